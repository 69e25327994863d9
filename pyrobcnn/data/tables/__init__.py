"""Tables for training and for prediction."""

from pyrobcnn.data.tables.options import ReadOptions
from pyrobcnn.data.tables.reading import Chunk, TrainingTable, read_training_table, stream_table
from pyrobcnn.data.tables.schema import TableSchema

__all__ = ["Chunk", "ReadOptions", "TableSchema", "TrainingTable", "read_training_table", "stream_table"]
