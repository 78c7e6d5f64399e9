"""The DaemonSet and its image, under a real kubelet and containerd in a guest."""

import json
import re
import tempfile
import unittest
from contextlib import ExitStack
from pathlib import Path

from host.arch import X86_64
from host.cache import ROOT, run
from host.cluster import BIN, FROM_GUEST, MISSING, PORT, cluster
from host.guest import Machine, boot
from host.payload import pagefit

from .support import GuestTest, only_in_full

MANIFEST = ROOT / "packaging/kubernetes.yaml"
NODE = ("containerd", "containernetworking-plugins", "iproute2", "procps", "socat")
NETWORK = ("-netdev", "user,id=net", "-device", "virtio-net-pci,netdev=net,romfile=")
# Each pod's annotations, and its memory limit. Its program holds 128 MiB.
PODS = {
    "asks": ({"pagefit/mode": "tune", "pagefit/huge-budget": "20Mi"}, "512Mi"),
    "silent": ({}, "512Mi"),
    "tight": ({"pagefit/mode": "tune"}, "144Mi"),
}


def pod(name, annotations, memory):
    container = {"name": "service", "image": "localhost/service:1", "args": ["private", f"/{name}"]}
    container["resources"] = {"limits": {"memory": memory, "cpu": "150m"}}
    metadata = {"name": name, "annotations": annotations}
    # The node is tainted.
    spec = {"containers": [container], "tolerations": [{"key": "lab", "operator": "Exists"}]}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


@only_in_full
@unittest.skipUnless(BIN.exists(), MISSING)
class Kubelet(GuestTest):
    def test_the_daemonset_tunes_the_pods_that_ask_and_have_room(self):
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        source = ROOT / "crates/pagefit/tests/programs/service.c"
        run(f"{X86_64.prefix}gcc", "-O2", "-static", "-pthread", "-o", folder / "service", source)
        (tag,) = re.findall(r"localhost/(pagefit:\S+)", MANIFEST.read_text())
        images = [folder / "own.tar", folder / "other.tar"]
        run(ROOT / "packaging/image", images[0], tag, "daemon", f"amd64={pagefit(X86_64)}")
        run(ROOT / "packaging/image", images[1], "service:1", "sparse", f"amd64={folder}/service")
        own = self.enterContext(cluster(folder))
        own.start_controllers(self.enterContext(ExitStack()))
        (folder / "pods").write_text("".join(json.dumps(pod(n, *v)) for n, v in PODS.items()))
        own.kubectl("create", "-f", folder / "pods")
        (folder / "static.json").write_text(json.dumps(pod("static", *PODS["asks"])))
        copies = [BIN / "kubelet", own.write_config("kubeconfig", FROM_GUEST), *images]
        copies.append(folder / "static.json")
        machine = Machine(X86_64, "debian-6.1", packages=NODE, qemu_arguments=NETWORK, timeout=900)
        print(self.succeeded(boot(machine, ["node-tests", f"{FROM_GUEST}:{PORT}"], copies)))
        restarts = "-o=jsonpath={.items[*].status.containerStatuses[*].restartCount}"
        self.assertEqual(own.kubectl("get", "pods", "--all-namespaces", restarts), "0 0 0 0 0")
