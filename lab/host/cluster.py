"""A Kubernetes API server and its etcd, on loopback. `make build/kubernetes` fetches them."""

import base64
import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .cache import ROOT, LabError, run

BIN = ROOT / "build/kubernetes/bin"
MISSING = "it needs micromamba, and then: make build/kubernetes"
PORT, ADMIN = 16443, "token-of-the-test"
# How a guest reaches the host's loopback.
FROM_GUEST = "10.0.2.2"


class Cluster:
    def __init__(self, folder: Path) -> None:
        self.folder, self.certificate = folder, folder / "ca.crt"

    def write_config(self, name: str, host: str) -> Path:
        authority = base64.b64encode(self.certificate.read_bytes()).decode()
        server = {"server": f"https://{host}:{PORT}", "certificate-authority-data": authority}
        config = {
            "clusters": [{"name": "lab", "cluster": server}],
            "users": [{"name": "lab", "user": {"token": ADMIN}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
            "current-context": "lab",
        }
        (self.folder / name).write_text(json.dumps(config))
        return self.folder / name

    def kubectl(self, *words: str | Path) -> str:
        access = [f"--kubeconfig={self.folder}/admin", f"--cache-dir={self.folder}"]
        return run(BIN / "kubectl", *access, *words)

    def start_controllers(self, stack: ExitStack) -> None:
        """They make the DaemonSet's pod, and give pods their node."""
        flags = "--kubeconfig=admin --secure-port=0 --leader-elect=false"
        self.start(stack, "kube-scheduler", flags)
        flags += (
            " --root-ca-file=ca.crt --controllers=daemonset,root-ca-cert-publisher,nodelifecycle"
        )
        self.start(stack, "kube-controller-manager", flags)

    def start(self, stack: ExitStack, program: str, flags: str) -> subprocess.Popen[bytes]:
        with (self.folder / f"{program}.log").open("a") as log:
            words = [str(BIN / program), *flags.split()]
            process = subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log)
        stack.callback(stack.enter_context(process).kill)
        return process

    def start_server(self, stack: ExitStack) -> None:
        self.server = self.start(
            stack,
            "kube-apiserver",
            f"""--etcd-servers=http://127.0.0.1:12379 --bind-address=127.0.0.1 --secure-port={PORT}
            --advertise-address={FROM_GUEST} --tls-cert-file=server.crt --tls-private-key-file=key
            --token-auth-file=tokens --authorization-mode=RBAC --service-account-issuer=lab
            --service-account-key-file=key --service-account-signing-key-file=key
            --service-cluster-ip-range=10.96.0.0/24 --allow-privileged""",
        )
        while self.server.poll() is None:
            try:
                self.kubectl("get", "--raw=/readyz")
                return
            except LabError:
                time.sleep(0.5)
        raise LabError((self.folder / "kube-apiserver.log").read_text()[-2000:])


@contextmanager
def cluster(folder: Path) -> Iterator[Cluster]:
    """With pagefit's Kustomize base applied."""
    request = "openssl req -x509 -newkey rsa:2048 -nodes"
    script = f"""{request} -subj /CN=ca -keyout ca.key -out ca.crt
        {request} -subj /CN=server -keyout key -out server.crt -CA ca.crt -CAkey ca.key \\
            -addext basicConstraints=CA:FALSE \\
            -addext subjectAltName=IP:127.0.0.1,IP:{FROM_GUEST},IP:10.96.0.1
        echo {ADMIN},admin,1,system:masters >tokens"""
    run("sh", "-ec", script, cwd=folder)
    with ExitStack() as stack:
        own, url = Cluster(folder), "http://127.0.0.1:12379"
        urls = f"--listen-client-urls={url} --advertise-client-urls={url}"
        own.start(stack, "etcd", f"{urls} --listen-peer-urls=http://127.0.0.1:12380")
        own.write_config("admin", "127.0.0.1")
        own.start_server(stack)
        own.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", ROOT / "packaging")
        own.kubectl("create", "serviceaccount", "default")
        yield own
