import csv
import functools
import gzip
import hashlib
import http.server
import struct
import threading

import pytest
import torch

from secant.paper import mnist, mnist_files
from secant.paper.cli import main


@pytest.fixture
def files():
    """Small IDX files, by name. An image of the digit k has a bright row 2k."""
    contents = {}
    for prefix, count in (("train", 300), ("t10k", 40)):
        labels = torch.arange(count) % 10
        images = torch.randint(50, (count, 28, 28), dtype=torch.uint8)
        images[torch.arange(count), 2 * labels] = 255
        contents[f"{prefix}-images-idx3-ubyte"] = struct.pack(">4I", 2051, count, 28, 28) + images.numpy().tobytes()
        contents[f"{prefix}-labels-idx1-ubyte"] = struct.pack(">2I", 2049, count) + bytes(labels.tolist())
    return contents


def write_files(directory, files, rename=lambda name: name, compress=lambda content: content):
    for name, content in files.items():
        (path := directory / rename(name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(compress(content))
    return directory


@pytest.fixture
def mirror(files, tmp_path, monkeypatch):
    """A loopback server with the files, and an empty cache."""
    directory, requests = write_files(tmp_path / "mirror", files, "{}.gz".format, gzip.compress), []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        checksums = {path.stem: "md5:" + hashlib.md5(path.read_bytes()).hexdigest() for path in directory.iterdir()}
        monkeypatch.setattr(mnist_files, "MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(mnist_files, "CHECKSUMS", checksums)
        monkeypatch.setattr(mnist_files.pooch, "os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        server.directory, server.requests = directory, requests
        yield server
        server.shutdown()


def test_network_sizes_match_paper():
    assert [sum(p.numel() for p in build().parameters()) for build in (mnist.build_mlp, mnist.build_lenet)] == [
        84_060,
        61_706,
    ]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "rename", [str, "{}.gz".format, "MNIST/raw/{}".format, "{0}/{0}".format, lambda name: name.replace("-idx", ".idx")]
)
def test_common_directory_layouts_load(files, tmp_path, rename, compress):
    train, test = mnist_files.load_splits(write_files(tmp_path, files, rename, compress))
    assert (train.images.shape, test.labels[:11].tolist()) == ((300, 1, 28, 28), [*range(10), 0])
    assert (train.images[7, 0, 14] == 255).all()


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("train-images-idx3-ubyte", lambda content: content[:5000], "truncated"),
        ("train-images-idx3-ubyte", lambda content: gzip.compress(content)[:5000], "truncated"),
        ("train-images-idx3-ubyte", lambda content: b"", "truncated"),
        ("t10k-images-idx3-ubyte", lambda content: b"<html>Not found, sorry</html>", "not an IDX file"),
        ("t10k-labels-idx1-ubyte", lambda content: struct.pack(">2I", 2049, 2) + bytes(2), "has 2 labels"),
        ("t10k-labels-idx1-ubyte", lambda content: content[:-1] + b"\x20", "above 9"),
        ("t10k-labels-idx1-ubyte", None, "found no t10k-labels"),
    ],
)
def test_invalid_file_is_named_in_error(files, tmp_path, capsys, name, corrupt, message):
    content = files.pop(name)
    write_files(tmp_path, files | ({name: corrupt(content)} if corrupt else {}))
    with pytest.raises(SystemExit):
        main(["reproduce", "lenet", "--data", str(tmp_path), "--out", str(tmp_path / "out")])
    error = capsys.readouterr().err
    assert (message in error, name in error) == (True, True)


def test_download_is_cached_and_replaces_corrupt_file(mirror):
    directory = mnist_files.download_files()
    assert len(mnist_files.load_splits(mnist_files.download_files())[0].labels) == 300
    assert len(mirror.requests) == 4
    (directory / "t10k-labels-idx1-ubyte.gz").write_bytes(b"corrupt")
    assert len(mnist_files.load_splits(mnist_files.download_files())[1].labels) == 40
    assert len(mirror.requests) == 5


@pytest.mark.parametrize("fault", ["truncated", "missing", "no network"])
def test_failed_download_suggests_data_option(mirror, capsys, fault):
    path = mirror.directory / "train-images-idx3-ubyte.gz"
    if fault == "no network":
        mirror.shutdown()
        mirror.server_close()
    else:
        path.unlink() if fault == "missing" else path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SystemExit):
        main(["reproduce", "mnist-mlp"])
    assert "pass --data DIR" in capsys.readouterr().err
    assert not list(mirror.directory.parent.glob(f"cache/*/{path.name}"))


@pytest.mark.parametrize(("experiment", "iterations"), [("mnist-mlp", 20), ("lenet", 2)])
def test_command_writes_results(files, tmp_path, experiment, iterations):
    data, out = write_files(tmp_path / "data", files), tmp_path / "out"
    main(["reproduce", experiment, "--quick", "--iterations", str(iterations), "--data", str(data), "--out", str(out)])
    assert len(list(out.glob("*.png"))) == 3
    summary = {
        row["method"]: row for row in csv.DictReader((out / f"{experiment}_summary.csv").read_text().splitlines())
    }
    assert list(summary) == list(mnist.METHODS)
    assert float(summary["oLNAQ"]["evaluations"]) == 2 * float(summary["oL-MoSR1"]["evaluations"]) == 2 * iterations
    assert experiment == "lenet" or float(summary["oL-SR1-N"]["mean_test_accuracy"]) == 100
