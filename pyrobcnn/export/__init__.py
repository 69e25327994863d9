"""From a function of one row, in torch, to an ONNX file for any number of rows."""
