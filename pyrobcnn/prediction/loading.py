"""Opening a saved posterior, ensemble or checkpoint."""

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat

from torch import Tensor, nn

from pyrobcnn import checks
from pyrobcnn.data.images import ImageEncoder
from pyrobcnn.data.tables import TableEncoder
from pyrobcnn.devices import advising_on_memory, is_out_of_memory
from pyrobcnn.guides.auto import AnyGuide
from pyrobcnn.likelihoods.warp import Warp
from pyrobcnn.models.base import Model
from pyrobcnn.models.gp.kernels import Kernel
from pyrobcnn.prediction.conformal import Conformal
from pyrobcnn.prediction.derived import Derived
from pyrobcnn.prediction.ensemble import Ensemble
from pyrobcnn.prediction.history import History
from pyrobcnn.prediction.imputation import Imputer
from pyrobcnn.prediction.novelty import Familiar
from pyrobcnn.prediction.posterior import Posterior
from pyrobcnn.prediction.units import Units
from pyrobcnn.storage import container
from pyrobcnn.storage.atomic import PathLike
from pyrobcnn.storage.state import Code, MissingCodeError, unpack
from pyrobcnn.storage.tree import Saved

_ENCODERS: dict[str, type[TableEncoder] | type[ImageEncoder]] = {
    "table": TableEncoder,
    "images": ImageEncoder,
}


@advising_on_memory("The model is too large for what is free. Close other programs.")
def load(
    path: PathLike,
    net: nn.Module | Sequence[nn.Module] | None = None,
    *,
    classes: Iterable[type] = (),
    guide: Callable[[Model], AnyGuide] | None = None,
    kernel: Kernel | None = None,
    device: str = "cpu",
) -> Posterior | Ensemble:
    """Read a saved model or a checkpoint. No code in the file is ever run.

    Args:
        path: The file.
        net: An instance of your own network, if the model wraps one. Its weights don't matter. If an
            ensemble's members have different ones, a list of them in order.
        classes: Your own guide or likelihood classes, if the file has any.
        guide: A function from the model to the guide, for an autoguide that a file cannot describe.
        kernel: A GPyTorch kernel that is built as your own was. Its values don't matter.
        device: Where to put the model.

    Returns:
        What was saved, with its calibration, its encoder and its `metadata`.
    """
    if not isinstance(kernel, Kernel | None):
        raise TypeError(f"kernel must be a built GPyTorch kernel, such as RBFKernel(), but is {kernel!r}.")
    saved = container.read(path)
    nets = repeat(net) if net is None or isinstance(net, nn.Module) else iter(net)
    try:
        result = _built(saved, Code(nets, tuple(classes), guide, kernel, any_net="members" not in saved))
    except MissingCodeError:
        raise
    except (
        LookupError,
        TypeError,
        ValueError,
        RuntimeError,
        AttributeError,
        ArithmeticError,
        AssertionError,
    ) as error:
        if is_out_of_memory(error):
            raise
        cause = "is damaged" if net is None else "was not saved from a network like the `net` given"
        cause = cause if kernel is None else "was not saved from a kernel like the one given"
        raise ValueError(f"{path} {cause}: {error}") from error
    return result.to(device)


def _built(saved: Saved, code: Code) -> Posterior | Ensemble:
    result: Posterior | Ensemble
    if "members" in saved:
        result = Ensemble([_built(member, code) for member in saved["members"]], saved["weights"])
    else:
        family = unpack(saved, code)
        result = Posterior(family.model, family)
        result.history = History(**saved["history"])
        result.units = None if saved["units"] is None else _units(**saved["units"])  # type: ignore[arg-type]
        if (derived := saved.get("derived")) is not None:
            result.derived = Derived.from_saved(*derived)
    result.calibration = checks.positive("calibration", saved["calibration"])
    result.metadata = saved["metadata"]
    result.conformal = None if saved["conformal"] is None else Conformal(*saved["conformal"])
    if (familiar := saved.get("familiar")) is not None:
        result.familiar = Familiar.from_saved(*familiar)
    result.imputer = None if saved["imputer"] is None else Imputer(*saved["imputer"])
    result.default_draws = saved["default_draws"]
    for kind, encoder in (saved["encoder"] or {}).items():
        result.encoder = _ENCODERS[kind].from_saved(**encoder)  # type: ignore[arg-type]
    return result


def _units(warp: tuple[Tensor, Tensor, Tensor, bool] | None = None, **tensors: Tensor | None) -> Units:
    if not all(value is None or isinstance(value, Tensor) for value in tensors.values()):
        raise TypeError("its units are not tensors")
    return Units(**tensors, warp=None if warp is None else Warp(*warp))  # type: ignore[arg-type]
