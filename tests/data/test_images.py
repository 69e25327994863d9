import io
import json
import pickle
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as transforms

from pyrobcnn.data.images import ImageDataset, ImageEncoder, ImageFormat, open_images
from pyrobcnn.data.kinds import is_images

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), dtype=np.uint8)
EXPECTED = PIXELS.transpose(0, 3, 1, 2) / 255
LABELS = [0, 0, 1, 1]
CLASSES = ["cat", "dog"]
RAW = ImageFormat(3, 5, 6, (0.0,) * 3, (1.0,) * 3)


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(PIXELS[0])).save(path, **options)
    return path


def as_folder(folder):
    for index, pixels in enumerate(PIXELS):
        save(folder / CLASSES[LABELS[index]] / f"{index}.PNG", Image.fromarray(pixels))
    return folder


def as_shard(path, rows=slice(None), labels=LABELS, names=CLASSES):
    cells = []
    for pixels in PIXELS[rows]:
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        cells.append({"bytes": file.getvalue(), "path": None})
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": {"names": names}}}})}
    pq.write_table(pa.table({"img": cells, "label": labels[rows]}, metadata=metadata), path, row_group_size=1)
    return path


def as_shards(folder):
    as_shard(folder / "train-00000-of-00002.parquet", slice(3))
    as_shard(folder / "train-00001-of-00002.parquet", slice(3, 4))
    return folder


def as_arrays(folder, **arrays):
    np.savez_compressed(folder / "a.npz", **(arrays or {"x": PIXELS, "y": LABELS, "classes": CLASSES}))
    return folder / "a.npz"


def tensors(source, format=RAW):
    dataset = ImageDataset(source, format)
    return torch.stack([dataset[index] for index in range(len(dataset))]).numpy()


@pytest.mark.parametrize(
    ("store", "name"),
    [(as_folder, "dog/3.PNG"), (as_shards, "train-00001-of-00002.parquet[0]"), (as_arrays, "a.npz[3]")],
)
def test_every_layout_gives_the_same_tensors(tmp_path, store, name):
    path = store(tmp_path)
    source = open_images(path)
    assert is_images(path)
    assert (len(source), source.classes, source.num_unlabelled, source.names[3]) == (4, CLASSES, 0, name)
    dataset = pickle.loads(pickle.dumps(ImageDataset(source, RAW, ["DOG ", "bird", "Cat"])))
    assert dataset.labels.tolist() == [2, 2, 0, 0]
    for index in (3, 0, 2, 1):
        image, label = dataset[index]
        assert (image.dtype, label) == (torch.float32, dataset.labels[index])
        np.testing.assert_allclose(image, EXPECTED[index], atol=1e-6)


def test_tables_are_not_images(tmp_path, write):
    pq.write_table(pa.table({"x": [1]}), tmp_path / "table.parquet")
    assert not any(map(is_images, [write("x,y\n"), tmp_path / "table.parquet", tmp_path / "absent.csv"]))
    with pytest.raises(ValueError, match="If it is a table, name the file itself"):
        open_images(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"images": PIXELS.transpose(0, 3, 1, 2), "labels": np.array(LABELS)[:, None]},
        {"X": PIXELS / 255, "Y": np.eye(2)[LABELS]},
        {"x_train": PIXELS.astype(">f4"), "y_train": np.array(LABELS, float)},
        {"arr_0": np.asfortranarray(PIXELS), "arr_1": np.array(["0", "0", "1", "1"], "S")},
        {"data": PIXELS.astype(np.uint16) * 257, "target": LABELS},
    ],
)
def test_array_layouts(tmp_path, arrays):
    source = open_images(as_arrays(tmp_path, **arrays))
    assert (source.classes, source.labels.tolist()) == (["0", "1"], LABELS)
    np.testing.assert_allclose(tensors(source), EXPECTED, atol=1e-6)


def test_dark_arrays_are_scaled_like_the_training_ones(tmp_path):
    format = ImageFormat.infer(open_images(as_arrays(tmp_path, x=PIXELS[..., 0] * 1.0)), mean=0, std=1)
    dark = open_images(as_arrays(tmp_path, x=np.ones((1, 5, 6))))
    with pytest.warns(UserWarning, match="white was 255"):
        np.testing.assert_allclose(tensors(dark, format), np.full((1, 1, 5, 6), 1 / 255), rtol=1e-6)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": PIXELS, "y": np.array(LABELS, object)}, "pickled objects"),
        ({"x": PIXELS.astype(object)}, "Save numbers of shape"),
        ({"x": PIXELS.reshape(4, -1)}, r"shape \[4, 90\]"),
        ({"x": PIXELS, "y": [0, 1]}, "4 images, but labels of shape"),
        ({"x": PIXELS, "y": [0.5] * 4}, "not whole numbers"),
        ({"x": PIXELS, "y": [0, 1, 2, 3], "classes": CLASSES}, "names 2 classes"),
        ({"a": PIXELS, "b": LABELS}, "Name the images x"),
        ({"x": PIXELS * np.nan}, r"a.npz\[0\] has pixels that are NaN"),
        ({"x": PIXELS[..., :2]}, "has 2 channel"),
        ({"x": np.zeros((10_001, 1, 1)), "y": np.arange(10_001)}, "10,001 classes"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    with pytest.raises(ValueError, match=message):
        tensors(open_images(as_arrays(tmp_path, **arrays)))


def split_shards(folder):
    as_shard(folder / "test-00000-of-00001.parquet", slice(1))
    return as_shards(folder)


def split_folders(folder):
    save(folder / "test" / "cat" / "0.png")
    return as_folder(folder / "train").parent


def split_arrays(folder):
    return as_arrays(folder, x_train=PIXELS, y_train=LABELS, x_test=PIXELS[:1], y_test=[0])


@pytest.mark.parametrize("store", [split_shards, split_folders, split_arrays])
def test_splits_are_never_mixed(tmp_path, store):
    path = store(tmp_path)
    with pytest.raises(ValueError, match="'test', 'train', which must not be mixed"):
        open_images(path)
    for split, count in (("train", 4), ("test", 1)):
        with pytest.warns(UserWarning, match=f"Only '{split}' is read"):
            assert len(open_images(path, split=split)) == count


def test_a_pattern_picks_shards(tmp_path):
    pattern = split_shards(tmp_path) / "train-*"
    assert is_images(pattern)
    assert len(open_images(pattern)) == 4


def test_shards_must_agree(tmp_path):
    as_shard(as_shards(tmp_path) / "train-2.parquet", names=CLASSES[::-1])
    with pytest.raises(ValueError, match="other columns or class names"):
        open_images(tmp_path)


def test_unlabelled_rows(tmp_path):
    source = open_images(as_shard(tmp_path / "a.parquet", labels=[None, 1, -1, 0]))
    dataset = ImageDataset(source, RAW, CLASSES)
    assert (source.num_unlabelled, dataset.labels.tolist(), len(tensors(source))) == (2, [1, 0], 4)
    np.testing.assert_allclose(dataset[1][0], EXPECTED[3], atol=1e-6)


def test_flat_folder_and_single_file(tmp_path):
    file = save(tmp_path / "one.png")
    (tmp_path / "._one.png").touch()
    (tmp_path / "Thumbs.db").touch()
    for source in (open_images(tmp_path), open_images(file)):
        assert (len(source), source.classes, source.names[0]) == (1, None, "one.png")
        with pytest.raises(ValueError, match="have no labels"):
            ImageDataset(source, RAW, CLASSES)


def test_what_a_folder_leaves_out_is_reported(tmp_path):
    save(as_folder(tmp_path) / "loose.png")
    (tmp_path / "fox").mkdir()
    (tmp_path / "fox" / "a.heic").touch()
    with pytest.warns(UserWarning, match="fox/a.heic"), pytest.warns(UserWarning, match="not classes: 'fox'"):
        source = open_images(tmp_path)
    assert (source.classes, source.num_unlabelled) == (CLASSES, 1)


def test_bad_classes_and_paths(tmp_path):
    with pytest.raises(ValueError, match="holds no images"):
        open_images(tmp_path)
    with pytest.raises(FileNotFoundError):
        open_images(tmp_path / "absent")
    source = open_images(as_folder(tmp_path))
    with pytest.raises(ValueError, match="classes that the model does not: 'dog'"):
        ImageDataset(source, RAW, ["cat", "fox"])
    with pytest.raises(ValueError, match="single class"):
        ImageDataset(source, RAW, ["cat"])


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (9, 2), 51), [0.2] * 3),
        ("bits.png", Image.new("1", (3, 3), 1), [1] * 3),
        ("16.png", Image.new("I;16", (20, 20), 13_107), [0.2] * 3),
        ("palette.gif", Image.new("RGB", (6, 5), (255, 0, 51)).quantize(), [1, 0, 0.2]),
        ("alpha.png", Image.new("RGBA", (6, 5), (0, 0, 255, 51)), [0.8, 0.8, 1]),
        ("grey-alpha.png", Image.new("LA", (6, 5), (0, 0)), [1] * 3),
        ("cmyk.jpg", Image.new("CMYK", (300, 200), (255, 0, 0, 0)), [0, 1, 1]),
    ],
)
def test_colour_modes_and_sizes(tmp_path, name, image, colour):
    loaded = tensors(open_images(save(tmp_path / name, image)))[0]
    np.testing.assert_allclose(
        loaded, np.broadcast_to(np.reshape(colour, (3, 1, 1)), (3, 5, 6)), atol=1 / 255
    )


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = save(tmp_path / "turned.png", Image.fromarray(np.rot90(PIXELS[0])), exif=exif)
    np.testing.assert_allclose(tensors(open_images(file))[0], EXPECTED[0], atol=1e-6)


def test_unreadable_images_are_named(tmp_path, monkeypatch):
    file = as_folder(tmp_path) / "dog" / "2.PNG"
    file.write_bytes(file.read_bytes()[:60])
    with pytest.raises(ValueError, match=r"2\.PNG cannot be read as an image"):
        tensors(open_images(tmp_path))
    monkeypatch.setattr("pyrobcnn.data.images.decode.MAX_PIXELS", 29)
    with pytest.raises(ValueError, match=r"0\.PNG is above the limit of 29 pixels"):
        tensors(open_images(tmp_path))


def test_inferred_format_standardises(tmp_path):
    source = open_images(as_folder(tmp_path))
    format = ImageFormat.infer(source)
    saved = asdict(format)
    assert list(saved) == ["channels", "height", "width", "mean", "std", "scale", "crop", "interpolation"]
    assert ImageFormat(**saved) == format
    images = tensors(source, format)
    assert images.shape == (4, 3, 5, 6)
    np.testing.assert_allclose([images.mean((0, 2, 3)), images.std((0, 2, 3))], [[0] * 3, [1] * 3], atol=1e-5)


def test_default_size_is_typical_and_capped(tmp_path):
    for index, size in enumerate([(200, 100), (200, 100), (8, 8)]):
        save(tmp_path / f"{index}.png", Image.new("L", size))
    assert ImageFormat.infer(open_images(tmp_path)) == ImageFormat(1, 32, 64, (0.0,), (1.0,))


def test_given_format(tmp_path):
    source = open_images(save(tmp_path / "red.png", Image.new("RGB", (4, 4), "red")))
    format = ImageFormat.infer(source, size=2, channels=1, mean=0.1, std=0.5)
    np.testing.assert_allclose(tensors(source, format), np.full((1, 1, 2, 2), (0.299 - 0.1) / 0.5), rtol=1e-6)
    with pytest.raises(ValueError, match="positive std for each of the 3"):
        ImageFormat.infer(source, std=[1, 1])


def test_cache(tmp_path):
    source = open_images(as_folder(tmp_path))
    cached, uncached = ImageDataset(source, RAW, CLASSES), ImageDataset(source, RAW, CLASSES, cache=False)
    for dataset in (cached, cached, uncached):
        dataset[0][0].zero_()
    (tmp_path / source.names[0]).unlink()
    np.testing.assert_allclose(cached[0][0], EXPECTED[0], atol=1e-6)
    with pytest.raises(ValueError, match="cannot be read"):
        uncached[0]


def test_the_temporary_copy_can_never_be_left_behind(tmp_path, monkeypatch):
    path = as_arrays(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    source = open_images(path)
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_allclose(tensors(source), EXPECTED, atol=1e-6)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_tiff_is_turned_upright(tmp_path, orientation, turns, mode, compression):
    upright = Image.fromarray(PIXELS[0]).convert(mode)
    stored = upright.rotate(90 * turns, expand=True)
    file = save(tmp_path / "a.tif", stored, tiffinfo={0x0112: orientation}, compression=compression)
    np.testing.assert_array_equal(tensors(open_images(file)), tensors(open_images([upright])))


def test_a_jpeg_with_a_damaged_exif_block_is_read(tmp_path):
    file = save(tmp_path / "damaged.jpg", exif=b"Exif\0\0not a TIFF header", dpi=(72, 72))
    with pytest.warns(UserWarning, match=r"damaged\.jpg.*damaged EXIF"):
        pixels = tensors(open_images(file))
    np.testing.assert_array_equal(pixels, tensors(open_images(save(tmp_path / "sound.jpg"))))


FORMS = {
    "folder": lambda folder: folder,
    "paths": lambda folder: sorted(folder.glob("*/*")),
    "array of strings": lambda folder: np.array(sorted(map(str, folder.glob("*/*")))),
    "PIL images": lambda _: [Image.fromarray(pixels) for pixels in PIXELS],
    "array": lambda _: PIXELS,
    "floats, channels first": lambda _: EXPECTED,
    "list of arrays": lambda _: list(PIXELS.astype(float)),
}


@pytest.mark.parametrize("form", FORMS)
def test_the_encoder_takes_every_form(tmp_path, form):
    images = FORMS[form](as_folder(tmp_path))
    encoder = ImageEncoder.fit(open_images(images, [7, 7, -1, -1]))
    assert ImageEncoder.from_saved(**asdict(encoder)) == encoder
    standard = (EXPECTED - EXPECTED.mean((0, 2, 3), keepdims=True)) / EXPECTED.std((0, 2, 3), keepdims=True)
    for given in (images, PIXELS):
        np.testing.assert_allclose(torch.stack(list(encoder.encode(given))), standard, atol=1e-5)


@pytest.mark.parametrize("labels", [[10, 2, 2, 10], [True, False, False, True], ["1.10", "1.1", "NA", "NA"]])
def test_labels_come_back_as_given(labels):
    source = open_images(PIXELS, np.array(labels))
    encoder = ImageEncoder.from_saved(**json.loads(json.dumps(asdict(ImageEncoder.fit(source)))))
    decoded = [encoder.labels[code] for code in encoder.dataset(source, labelled=True).labels]
    assert [(label, type(label)) for label in decoded] == [(label, type(label)) for label in labels]


def test_a_pil_image_is_turned_upright_and_left_as_it_was():
    image = Image.fromarray(np.rot90(PIXELS[0]))
    image.getexif()[0x0112] = 6
    image.info["exif"] = image.getexif().tobytes()
    np.testing.assert_allclose(tensors(open_images(image))[0], EXPECTED[0], atol=1e-6)
    assert image.size == (5, 6)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ([], None, "holds no images"),
        (PIXELS, None, "have no labels"),
        (PIXELS, [0, 1], "4 images, but labels of shape"),
        (PIXELS, [0, 1, "a", "b"], "mix text and numbers"),
        (PIXELS, [1] * 4, "single class"),
        (PIXELS.reshape(4, -1), LABELS, r"Pass \[image\], or \[N, H, W, C\]"),
        (["absent.png", "gone.png"], [0, 1], r"\.png cannot be read"),
    ],
)
def test_bad_images_in_python(images, labels, message):
    with pytest.raises(ValueError, match=message):
        ImageEncoder.fit(open_images(images, labels))


@pytest.mark.parametrize("shape", [(120, 200), (300, 120), (40, 40)])
def test_a_crop_is_torchvisions_resize_and_centre_crop(shape):
    coarse = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 6, 3), dtype=np.uint8))
    image = coarse.resize(shape[::-1], Image.Resampling.BILINEAR)
    resized = transforms.resize(image, 60, transforms.InterpolationMode.BICUBIC)
    expected = transforms.to_tensor(transforms.center_crop(resized, [48, 48]))
    cropping = ImageFormat(3, 48, 48, (0.0,) * 3, (1.0,) * 3, crop=0.8, interpolation="bicubic")
    np.testing.assert_allclose(cropping.load(open_images([image]), 0), expected, atol=0.01)
