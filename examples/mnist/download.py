"""Fetches MNIST, and keeps a file only if its checksum is right."""

import hashlib
from http.client import HTTPException
from urllib.request import urlopen

from secagg_fl import JobError

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
MOST_BYTES = 16 << 20  # the largest file has 10 MB


def download(folder, mirror):
    for name, checksum in SHA256.items():
        file, url = folder / name, f"{mirror.rstrip('/')}/{name}"
        if file.exists() and hashlib.sha256(file.read_bytes()).hexdigest() == checksum:
            continue
        print(f"Downloading {url}")
        try:
            with urlopen(url, timeout=60) as response:
                data = response.read(MOST_BYTES)
            if hashlib.sha256(data).hexdigest() != checksum:
                raise ValueError("its checksum is wrong")
            folder.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data)
        except (OSError, ValueError, HTTPException) as error:
            raise JobError(
                f"cannot download {url}: {error}. Name a folder that holds MNIST, or another --mirror."
            ) from None
