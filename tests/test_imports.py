"""A broken dependency shows its own error."""

import sys

import pytest

import pyrobcnn
from pyrobcnn.models import Backbone


def test_an_attribute_error_in_a_dependency_is_not_taken_for_a_missing_name(monkeypatch):
    def broken(name):
        raise AttributeError("module 'torch.jit' has no attribute 'script'")

    monkeypatch.setattr(pyrobcnn, "import_module", broken)
    with pytest.raises(ImportError, match=r"'torch\.jit' has no attribute 'script'"):
        from pyrobcnn import fit  # noqa: F401


def test_a_broken_timm_is_not_taken_for_a_failed_download(monkeypatch, tmp_path):
    (tmp_path / "timm.py").write_text("raise ImportError('libtorch is of another version')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "timm", raising=False)
    with pytest.raises(ImportError, match="libtorch"):
        Backbone("timm/resnet18", 2)
