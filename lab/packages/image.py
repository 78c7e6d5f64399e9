"""An archive in the OCI image layout, which holds nothing but the static binary."""

import gzip
import hashlib
import io
import json
import tarfile
from pathlib import Path

MEDIA = "application/vnd.oci.image"


def archive(files: dict[str, bytes], mode: int) -> bytes:
    """It has no times and no owners, so the same files give the same digest."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), mode
            tar.addfile(entry, io.BytesIO(content))
    return stream.getvalue()


def build(binaries: dict[str, Path], tag: str, path: Path, argument: str = "daemon") -> Path:
    """The binaries are named by their architectures, as Go and Debian call them."""
    program, version = tag.split(":")
    files = {"oci-layout": b'{"imageLayoutVersion": "1.0.0"}'}

    def blob(kind: str, content: bytes | dict[str, object]) -> dict[str, object]:
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        digest = hashlib.sha256(data).hexdigest()
        files[f"blobs/sha256/{digest}"] = data
        return {"mediaType": f"{MEDIA}.{kind}", "digest": f"sha256:{digest}", "size": len(data)}

    def document(kind: str, **fields: object) -> dict[str, object]:
        return {"schemaVersion": 2, "mediaType": f"{MEDIA}.{kind}.v1+json", **fields}

    def manifest(architecture: str, binary: Path) -> dict[str, object]:
        layer = archive({program: binary.read_bytes()}, 0o755)
        platform: dict[str, object] = {"architecture": architecture, "os": "linux"}
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]}
        config = {"Entrypoint": [f"/{program}"], "Cmd": [argument]}
        whole = document(
            "manifest",
            config=blob("config.v1+json", platform | {"config": config, "rootfs": rootfs}),
            layers=[blob("layer.v1.tar+gzip", gzip.compress(layer, mtime=0))],
        )
        return blob("manifest.v1+json", whole) | {"platform": platform}

    both = document("index", manifests=[manifest(*pair) for pair in binaries.items()])
    names = {
        "org.opencontainers.image.ref.name": version,
        "io.containerd.image.name": f"localhost/{tag}",
    }
    top = document("index", manifests=[blob("index.v1+json", both) | {"annotations": names}])
    path.write_bytes(archive(files | {"index.json": json.dumps(top).encode()}, 0o644))
    return path
