"""Images for training and for prediction."""

from pyrobcnn.data.images.dataset import ImageDataset
from pyrobcnn.data.images.format import ImageFormat
from pyrobcnn.data.images.reading import open_images
from pyrobcnn.data.images.source import ImageSource

__all__ = ["ImageDataset", "ImageFormat", "ImageSource", "open_images"]
