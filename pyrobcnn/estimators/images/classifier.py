"""The command line's image networks as an estimator."""

from dataclasses import replace
from typing import Self, cast

import torch
from numpy.typing import ArrayLike

from pyrobcnn import checks
from pyrobcnn.data.images import ImageDataset, ImageEncoder, open_images
from pyrobcnn.data.images.reading import Images
from pyrobcnn.estimators.base import Classifier
from pyrobcnn.estimators.images.choice import image_task
from pyrobcnn.estimators.tables.task import Seed
from pyrobcnn.messages import warn
from pyrobcnn.prediction.raw import Raw


class BayesianImageClassifier(Classifier):
    """Classifies images that come as a folder, paths, PIL images or arrays, of any sizes.

    Args:
        arch: "dinov2" is a pretrained body, frozen, which is downloaded once. "lenet", "fast", "nin", "dsn"
            and "mlp" train from scratch. A name such as "timm/resnet18.a1_in1k" is fine-tuned. "auto" takes
            "dinov2" for photographs, and "lenet" for small grey drawings such as digits.
        method: "auto", which is "bernoulli"; "concrete", "meanfield" or "point".
        image_size: The side of the square that images are resized to. The default suits them and `arch`.
        augment: Shift the training images at random, and mirror them if they are in colour. Turn it off
            where position, or left and right, decides the class. "dinov2" does neither.

    The other arguments are `BayesianRegressor`'s.
    """

    def __init__(
        self,
        arch: str = "auto",
        *,
        method: str = "auto",
        image_size: int | None = None,
        augment: bool = True,
        epochs: int | None = None,
        num_samples: int = 100,
        random_state: Seed = None,
        device: str = "auto",
        verbose: bool = True,
    ) -> None:
        self.arch = arch
        self.method = method
        self.image_size = image_size
        self.augment = augment
        self.epochs = epochs
        self.num_samples = num_samples
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def fit(self, X: Images, y: ArrayLike | None = None) -> Self:
        """Train and calibrate the network.

        Args:
            X: N images: a folder with a subfolder for each class, or paths, PIL images or arrays of pixels.
            y: Their labels, [N]. By default they come with the images, as their subfolders' names do.

        Returns:
            This estimator.
        """
        checks.optional_counts(image_size=self.image_size)
        source = open_images(X, y, split="train")
        task = image_task(
            source,
            self.arch,
            self.image_size,
            seed=self._draw_seed(),
            device=self.device,
            epochs=self.epochs,
            augment=self.augment,
            progress=self.verbose,
        )
        if source.num_unlabelled:
            warn(f"{source.num_unlabelled:,} of the images have no label, and are left out.")
        task.check_labels()
        task.encoder = replace(task.encoder, raw_arrays=True)
        trained = task.train(self.method, torch.arange(len(task.labels)))
        self.classes_ = trained.posterior.classes
        return self._keep(trained)

    def _inputs(self, X: Raw) -> ImageDataset:
        return cast(ImageEncoder, self.posterior_.encoder).encode(cast(Images, X))
