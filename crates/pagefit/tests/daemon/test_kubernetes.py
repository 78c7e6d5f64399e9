"""Against a real API server. No kubelet runs, so a file stands in for each process's cgroup."""

import json
import shutil
import sys
import unittest
from contextlib import ExitStack

from support import ROOT, DaemonTest, huge

sys.path.insert(0, str(ROOT / "lab"))

from host.cluster import BIN, MISSING, PORT, cluster


@unittest.skipUnless(BIN.exists(), MISSING)
class Kubernetes(DaemonTest):
    def pod(self, name, node, *annotations, mirrors=None):
        spec = json.dumps({"spec": {"nodeName": node}})
        flags = [f"--overrides={spec}", *(f"--annotations=pagefit/{a}" for a in annotations)]
        flags += [f"--annotations=kubernetes.io/config.mirror={mirrors}"] if mirrors else []
        made = self.cluster.kubectl("run", name, "--image=none", "-o=json", *flags)
        uid, process = json.loads(made)["metadata"]["uid"], self.serve("service")
        # A static pod's cgroup has the hash that its mirror notes.
        uid = mirrors if name == "static" else uid
        self.cover(f"/proc/{process.pid}/cgroup", f"0::/kubepods/burstable/pod{uid}/1234\n")
        return process

    def setUp(self):
        super().setUp()
        self.cluster = self.enterContext(cluster(self.folder))
        kubectl, account = self.cluster.kubectl, self.folder / "account"
        account.mkdir()
        shutil.copy(self.cluster.certificate, account)
        (account / "token").write_text(kubectl("create", "token", "pagefit", "-n", "pagefit"))

    def follow(self):
        env = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(PORT)}
        self.daemon("", "--node=here", "--service-account=account", env=env)

    def test_a_static_pod_is_found_by_its_mirror_which_can_name_no_other_pod(self):
        kubectl = self.cluster.kubectl
        static = self.pod("static", "here", "mode=tune", mirrors="0123456789abcdef" * 2)
        silent = self.pod("silent", "here")
        uid = kubectl("get", "pod/silent", "-o=jsonpath={.metadata.uid}")
        self.pod("false", "here", "mode=tune", mirrors=uid).kill()
        self.follow()
        self.eventually(lambda: huge(static), 64)
        self.stays(lambda: huge(silent), 0)
        kubectl("delete", "pod/static", "--force")
        self.eventually(lambda: huge(static), 0)

    def test_the_daemonset_tolerates_every_taint(self):
        query = "-o=jsonpath={.spec.template.spec.tolerations}"
        found = self.cluster.kubectl("get", "daemonset/pagefit", "-n", "pagefit", query)
        self.assertEqual(json.loads(found), [{"operator": "Exists"}])

    def test_pods_opt_in_and_set_their_budgets(self):
        kubectl = self.cluster.kubectl
        asks = self.pod("asks", "here", "mode=tune", "huge-budget=20Mi")
        silent, far = self.pod("silent", "here"), self.pod("far", "there", "mode=tune")

        def sizes():
            return [huge(process) for process in (asks, silent, far)]

        self.follow()
        self.eventually(sizes, [20, 0, 0])
        self.eventually(lambda: self.metric("service_huge_bytes", "default/asks/service"), 20 << 20)

        kubectl("annotate", "pod/silent", "pagefit/mode=tune", "pagefit/budget=plenty")
        self.logs("pod default/silent is left alone: pagefit/budget")
        self.cluster.server.kill()
        self.eventually(lambda: self.metric("kubernetes_failing"), 1)
        self.stays(sizes, [20, 0, 0])

        self.cluster.start_server(self.enterContext(ExitStack()))
        kubectl("annotate", "pod/silent", "pagefit/budget-")
        kubectl("annotate", "pod/asks", "pagefit/mode-")
        self.eventually(sizes, [0, 64, 0])
        self.assertEqual(self.metric("kubernetes_failing"), 0)
