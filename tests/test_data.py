import functools
import hashlib
import http.server
import io
import os
import pickle
import shutil
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import banditlib as bl
from banditlib.data import cifar
from banditlib.data.augment import make_crop_and_flip
from banditlib.data.sources import download, find_data

LABELS = np.arange(50_000) % 5
DATA_DIRECTORY = Path(os.environ.get("BANDITLIB_DATA", "absent"))
needs_data = pytest.mark.skipif(
    not [*DATA_DIRECTORY.glob("cifar10*/train.parquet")], reason="no CIFAR-10 in BANDITLIB_DATA"
)


@pytest.mark.parametrize("kind", ["symmetric", "pair"])
@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_noise_flips_the_requested_fraction(kind, rate):
    labels, mask, actual_rate = bl.add_label_noise(LABELS, rate, kind)
    assert np.array_equal(mask, labels != LABELS) and actual_rate == mask.mean() == pytest.approx(
        rate, abs=0.01
    )
    shifts = np.bincount((labels - LABELS) % 5, minlength=5)[1:] / len(LABELS)
    assert shifts == pytest.approx(rate * (np.eye(4)[0] if kind == "pair" else np.full(4, 0.25)), abs=0.01)


def test_noise_follows_the_transition_matrix_and_the_seed():
    matrix = np.random.default_rng(0).dirichlet(np.ones(5), 5) * (1 - np.eye(5)[::-1])
    matrix /= matrix.sum(1, keepdims=True)
    labels = bl.add_label_noise(LABELS, matrix=matrix).labels
    assert np.bincount(5 * LABELS + labels, minlength=25) / 10_000 == pytest.approx(matrix.ravel(), abs=0.02)
    assert np.array_equal(labels, bl.add_label_noise(torch.tensor(LABELS), matrix=matrix).labels)
    assert not np.array_equal(labels, bl.add_label_noise(LABELS, matrix=matrix, seed=1).labels)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [0, 1], "rate": 40}, "from 0 to 1"),
        ({"labels": [0, 0], "rate": 0.1}, "at least 2"),
        ({"labels": [-1, 1], "rate": 0.1}, "label -1"),
        ({"labels": ["a"], "rate": 0.1}, "integers"),
        ({"labels": [0, 1]}, "exactly one of rate and matrix"),
        ({"labels": [0, 1], "matrix": [[1, 1], [0, 1]]}, "sum to 1"),
    ],
)
def test_invalid_noise_arguments_raise(arguments, message):
    with pytest.raises(bl.InputError, match=message):
        bl.add_label_noise(**arguments)


def test_crops_are_shifts_and_flips_of_the_padded_image():
    images, crops = torch.randint(256, (3, 8, 8, 3), dtype=torch.uint8), make_crop_and_flip(8, 2)
    views = crops(images, torch.ones(len(crops), dtype=torch.long), torch.arange(len(crops))).numpy()
    padded = np.pad(images[1], ((2, 2), (2, 2), (0, 0)), "reflect")
    expected = {
        padded[y : y + 8, x : x + 8][:, ::f].tobytes() for y in range(5) for x in range(5) for f in (1, -1)
    }
    assert {view.tobytes() for view in views} == expected and np.array_equal(
        views[crops.identity_view], images[1]
    )


@needs_data
def test_cifar_loads_and_human_labels_require_its_order():
    images, labels = cifar.load_cifar10("train", 300)
    assert images.shape == (300, 32, 32, 3) and images.dtype == np.uint8 and labels[:3].tolist() == [6, 9, 9]
    assert 0.3 < np.mean(cifar.load_human_labels("worse_label", labels) != labels) < 0.5
    with pytest.raises(bl.InputError, match="order"):
        cifar.load_human_labels("worse_label", labels[::-1])


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve `tmp_path` on loopback, with an empty cache and no `BANDITLIB_DATA`. Yield `CIFAR10`."""
    from torchvision.datasets import CIFAR10

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{http_server.server_port}/{cifar.ARCHIVE}")
        monkeypatch.setattr(cifar, "HUMAN_LABELS_URL", f"http://127.0.0.1:{http_server.server_port}/human.pt")
        monkeypatch.delenv("BANDITLIB_DATA", raising=False)
        monkeypatch.setenv("BANDITLIB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield CIFAR10
        http_server.shutdown()


def test_cifar_is_downloaded_once(server, tmp_path, monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    content = pickle.dumps({"data": pixels, "labels": [3, 1, 4, 1], "label_names": list(cifar.CLASSES)})
    with tarfile.open(tmp_path / cifar.ARCHIVE, "w:gz") as archive:
        entry = tarfile.TarInfo(f"{server.base_folder}/batch")
        entry.size = len(content)
        archive.addfile(entry, io.BytesIO(content))
    checksum = hashlib.md5(content).hexdigest()
    monkeypatch.setattr(server, "tgz_md5", hashlib.md5((tmp_path / cifar.ARCHIVE).read_bytes()).hexdigest())
    monkeypatch.setattr(server, "train_list", [["batch", checksum]])
    monkeypatch.setattr(server, "test_list", [["batch", checksum]])
    monkeypatch.setattr(server, "meta", {"filename": "batch", "key": "label_names", "md5": checksum})
    assert cifar.fingerprint() is None
    with ThreadPoolExecutor(4) as threads:
        loaded = list(threads.map(cifar.load_cifar10, ["train"] * 4, [3] * 4))
    (tmp_path / cifar.ARCHIVE).unlink()
    for images, labels in [*loaded, cifar.load_cifar10("test", 3)]:
        assert images.shape == (3, 32, 32, 3) and labels.tolist() == [3, 1, 4]
    assert cifar.fingerprint() == cifar.ORIGINAL
    shutil.rmtree(tmp_path / "cache" / cifar.EXTRACTED_DIRECTORY)
    assert cifar.fingerprint() == cifar.ORIGINAL, "the archive alone must have a fingerprint"


def test_download_shows_progress_on_stderr_unless_cached(server, tmp_path, capsys):
    (tmp_path / "human.pt").write_bytes(bytes(5000))
    assert download(cifar.HUMAN_LABELS_URL, "file").read_bytes() == bytes(5000)
    stdout, stderr = capsys.readouterr()
    assert stdout == "" and "100%" in stderr and "5.00k/5.00k" in stderr
    download(cifar.HUMAN_LABELS_URL, "file")
    assert capsys.readouterr() == ("", "")


def test_truncated_download_raises_and_leaves_no_file(server, tmp_path, monkeypatch):
    (tmp_path / "human.pt").write_bytes(bytes(1000))
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "copyfile", lambda _, a, b: b.write(a.read(10)))
    with pytest.raises(bl.InputError, match="save it as"):
        cifar.load_human_labels("worse_label", LABELS)
    assert not list((tmp_path / "cache").iterdir())


def test_failed_download_error_names_the_target_path(server, tmp_path):
    with pytest.raises(bl.InputError, match=r"save it as .*cifar-10-python\.tar\.gz"):
        cifar.load_cifar10()
    with pytest.raises(bl.InputError, match=r"save it as .*CIFAR-10_human\.pt"):
        cifar.load_human_labels("worse_label", LABELS)
    (tmp_path / cifar.ARCHIVE).write_text("<html>moved</html>")
    with pytest.raises(bl.InputError, match="save it as"):
        cifar.load_cifar10()
    assert cifar.fingerprint() is None


@pytest.mark.skipif(
    not [*DATA_DIRECTORY.glob("**/CIFAR-10_human.pt")], reason="no CIFAR-10N in BANDITLIB_DATA"
)
def test_published_label_file_downloads_and_loads(server, tmp_path):
    (tmp_path / "human.pt").write_bytes(next(DATA_DIRECTORY.glob("**/CIFAR-10_human.pt")).read_bytes())
    assert len(cifar.load_human_labels("aggre_label", np.array([6, 9, 9, 4]))) == 4


def test_label_file_with_arbitrary_objects_is_rejected(server, tmp_path):
    torch.save({"clean_label": Path("not an array")}, tmp_path / "human.pt")
    with pytest.raises(bl.InputError, match="not CIFAR-10N's label file"):
        cifar.load_human_labels("worse_label", LABELS)


@pytest.mark.parametrize("rate", [0, 0.05, 0.4])
def test_instance_dependent_noise_has_its_rate_and_follows_the_features(rate):
    rng, labels = np.random.default_rng(0), np.arange(20_000) % 10
    clusters = rng.integers(2, size=len(labels))
    features = (2 * clusters[:, None] - 1) * rng.normal(size=50) + rng.normal(0, 0.1, (len(labels), 50))
    noisy = bl.add_label_noise(labels, rate, "instance", features=features)
    assert noisy.rate == pytest.approx(rate, abs=0.01)
    if rate:
        counts = np.zeros((10, 2, 10))
        np.add.at(counts, (labels, clusters, noisy.labels), noisy.mask)
        assert counts.max(2).sum() > 0.7 * counts.sum() and (np.diff(counts.argmax(2)) != 0).all()
    with pytest.raises(bl.InputError, match="needs numeric features"):
        bl.add_label_noise(labels, rate, "instance")


def test_local_data_is_found_without_platformdirs(tmp_path, monkeypatch):
    """GPU hosts may have only the training dependencies."""
    (tmp_path / "table.csv").touch()
    monkeypatch.setenv("BANDITLIB_DATA", str(tmp_path))
    monkeypatch.delenv("BANDITLIB_CACHE")
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    assert find_data("*.csv") == tmp_path.resolve() / "table.csv"
