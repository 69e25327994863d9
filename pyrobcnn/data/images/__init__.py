"""Images for training and for prediction."""

from pyrobcnn.data.images.encoder import ImageDataset, ImageEncoder
from pyrobcnn.data.images.format import ImageFormat
from pyrobcnn.data.images.reading import Images, open_images
from pyrobcnn.data.images.source import ImageSource

__all__ = ["ImageDataset", "ImageEncoder", "ImageFormat", "ImageSource", "Images", "open_images"]
