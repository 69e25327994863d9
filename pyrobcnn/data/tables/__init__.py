"""Tables for training and for prediction: CSV, Excel, Parquet and DataFrames."""

from pyrobcnn.data.tables.encoder import TableEncoder, stream_table
from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.reading import Table
from pyrobcnn.data.tables.training import read_training_table

__all__ = ["ReadOptions", "Table", "TableEncoder", "read_training_table", "stream_table"]
