import json
import re
import subprocess
import urllib.parse
from contextlib import suppress

from support import ADDRESS, ROOT, DaemonTest, get

BIN, FILES = ROOT / "build/prometheus/usr/bin", ROOT / "packaging/prometheus"
SERVER = "127.0.0.1:9090"
# For each alert, series that set it off.
CAUSES = {
    "PagefitDown": {'up{job="pagefit"}': 0},
    "PagefitConfigRefused": {"pagefit_config_refused": 1},
    "PagefitOverBudget": {"pagefit_added_bytes": 2, "pagefit_added_budget_bytes": 1},
    "PagefitCannotSave": {"pagefit_save_failing": 1},
    "PagefitCannotReadPods": {"pagefit_kubernetes_failing": 1},
    "PagefitBudgetTooSmall": {
        'pagefit_service_unmet_gain_cores{name="a",mode="tune"}': 1,
        "pagefit_huge_bytes": 1,
        "pagefit_huge_budget_bytes": 1,
    },
    "PagefitObstructed": {'pagefit_service_obstructed{name="a"}': 1},
}


def query(expression):
    with suppress(OSError):
        answer = get(f"{SERVER}/api/v1/query?{urllib.parse.urlencode({'query': expression})}")
        return [float(each["value"][1]) for each in json.loads(answer)["data"]["result"]]
    return []


class Prometheus(DaemonTest):
    def test_it_scrapes_all_that_the_dashboard_and_the_alerts_use(self):
        self.serve("service")
        source = ROOT / "crates/pagefit/tests/programs/waste.c"
        self.check("cc", "-O2", "-pthread", "-o", "waste", source)
        self.spawn("./waste", "holds", "8", stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        self.daemon('[[rule]]\ncommand = "waste"\nmode = "observe"\n')
        job = {"job_name": "pagefit", "static_configs": [{"targets": [ADDRESS]}]}
        settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (self.folder / "prometheus.yml").write_text(json.dumps(settings))
        flags = (
            f"--config.file=prometheus.yml --storage.tsdb.path=data --web.listen-address={SERVER}"
        )
        self.spawn(BIN / "prometheus", *flags.split(), stderr=subprocess.DEVNULL)
        self.eventually(lambda: query('pagefit_service_huge_bytes{name="service"}'), [64 << 20])
        for panel in json.loads((FILES / "dashboard.json").read_text())["panels"]:
            for target in panel["targets"]:
                self.eventually(lambda t=target: bool(query(t["expr"].replace("$instance", ".*"))))
        for name in re.findall(r"pagefit_\w+", (FILES / "alerts.yaml").read_text()):
            self.assertTrue(query(name), name)
        (self.folder / "metrics").write_text(get(f"{ADDRESS}/metrics"))
        self.check("sh", "-c", '"$0" check metrics <metrics', BIN / "promtool")

    def test_each_alert_fires_for_its_cause_alone_and_not_at_once(self):
        rules = FILES / "alerts.yaml"
        self.assertEqual(re.findall(r"alert: (\w+)", rules.read_text()), list(CAUSES))
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        tests = [
            {
                "interval": "1m",
                "input_series": [{"series": s, "values": f"{v}+0x90"} for s, v in series.items()],
                "promql_expr_test": [
                    {"expr": firing, "eval_time": "2m", "exp_samples": []},
                    {
                        "expr": firing,
                        "eval_time": "80m",
                        "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
                    },
                ],
            }
            for alert, series in CAUSES.items()
        ]
        (self.folder / "tests").write_text(json.dumps({"rule_files": [str(rules)], "tests": tests}))
        self.check(BIN / "promtool", "test", "rules", "tests")
