"""From images and the name of an architecture to the task that trains it."""

from pyrobcnn.data.images import ImageDataset, ImageEncoder, ImageSource
from pyrobcnn.estimators.images.architectures import network_for, suitable_arch
from pyrobcnn.estimators.images.end_to_end import EndToEndTask
from pyrobcnn.estimators.images.frozen import FrozenTask
from pyrobcnn.estimators.images.task import ImageTask
from pyrobcnn.models import Dinov2
from pyrobcnn.seeding import Stream


def image_task(
    source: ImageSource,
    arch: str,
    size: int | None,
    *,
    seed: int,
    device: str,
    epochs: int | None,
    augment: bool,
    progress: bool = True,
) -> ImageTask:
    """Build the network that `arch` names, and read the images in the format that it takes."""
    classes = ImageEncoder.classes_of(source)
    if len(set(source.labels.tolist()) - {-1}) < 2:
        raise ValueError("All the images have the same label. A classifier needs two classes or more.")
    arch, reason = suitable_arch(source) if arch == "auto" else (arch, "")
    with Stream(seed):
        net, image_format = network_for(arch, source, size, len(classes))
    kind = FrozenTask if isinstance(net, Dinov2) else EndToEndTask
    dataset = ImageDataset(source, image_format, classes, cache=kind is EndToEndTask)
    encoder = ImageEncoder.fit(source, image_format)
    return kind(dataset, encoder, net, reason, seed, device, epochs, augment, progress)
