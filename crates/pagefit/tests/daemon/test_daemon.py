import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import unittest

from support import ADDRESS, IS_EMULATED, IS_ROOT, PAGEFIT, ROOT, DaemonTest, get, huge

MIB = 1 << 20
PSI = "some avg10={} avg60=0.00 avg300=0.00 total=1\n"


def rule(command, **settings):
    lines = (f'{key} = "{value}"\n' for key, value in settings.items())
    return f'[[rule]]\ncommand = "{command}"\n' + "".join(lines)


class Tuning(DaemonTest):
    def test_rules_decide_and_a_reload_takes_back(self):
        tuned, seen = self.serve("tuned"), self.serve("seen")
        daemon = self.daemon(rule("tuned") + rule("see*", mode="observe"), others='"ignore"')
        self.eventually(lambda: huge(tuned), 64)
        self.eventually(lambda: self.metric("huge_bytes"), 64 * MIB)
        self.eventually(lambda: self.metric("service_unmet_gain_cores", "seen") > 0.05)
        self.assertEqual(huge(seen), 0)

        self.reload(daemon, rule("tuned", budget="lots"))
        self.logs("line 9: ")
        self.eventually(lambda: self.metric("config_refused"), 1)
        self.stays(lambda: (huge(tuned), huge(seen)), (64, 0), 2)

        self.reload(daemon, rule("seen", huge_budget="20M"), others='"ignore"')
        self.eventually(lambda: (huge(tuned), huge(seen)), (0, 20))
        self.assertEqual(self.metric("config_refused"), 0)
        for process in (daemon, tuned, seen):
            self.end(process)

    def test_a_rule_can_put_code_on_huge_pages(self):
        source = ROOT / "crates/pagefit/tests/programs/text.c"
        self.check("cc", "-O2", "-rdynamic", "-fuse-ld=lld", "-o", "unaligned", source)
        self.check(PAGEFIT, "align", "unaligned", "-o", "aligned")
        # Larger writes may get huge pages from the file system itself.
        for copy in ("program", "probe"):
            self.check("sh", "-c", f"dd if=aligned of={copy} bs=4k conv=fsync && chmod +x {copy}")
        if self.spawn("./probe", "collapse-itself", stdout=subprocess.DEVNULL).wait():
            self.skipTest("this kernel or file system cannot collapse code")
        daemon = self.daemon(rule("program"))
        self.check("./program", "stays-small")
        self.reload(daemon, rule("program") + "code_threshold = 8\n")
        self.check("./program", "until-huge", "4")

    def test_waste_is_shown_and_an_idle_service_gives_it_back(self):
        doctor = json.loads(self.check(PAGEFIT, "doctor", "--json"))
        if not doctor["capabilities"]["split_frees"]:
            self.skipTest("it needs Linux 6.12")
        source = ROOT / "crates/pagefit/tests/programs/waste.c"
        self.check("cc", "-O2", "-pthread", "-o", "seen", source)
        for name in ("tuned", "ignored"):
            self.check("cp", "seen", name)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        all_three = [
            self.spawn(f"./{n}", "holds", "256", **pipes) for n in ("seen", "tuned", "ignored")
        ]
        for process in all_three:
            process.stdout.readline()
        self.daemon(rule("seen", mode="observe") + rule("tuned"), others='"ignore"')
        self.eventually(lambda: 62 * MIB <= self.metric("returned_bytes") <= 64 * MIB)
        self.eventually(lambda: 58 * MIB < self.metric("wasted_bytes") < 70 * MIB)
        self.assertAlmostEqual(self.metric("service_wasted_bytes", "seen") / MIB, 64, delta=6)
        self.assertEqual([huge(process) > 2 for process in all_three], [True, False, True])
        for process in all_three:
            process.stdin.close()
            self.assertEqual(process.wait(), 0)

    def test_observe_only_overrides_the_rules(self):
        service = self.serve("service")
        self.daemon(rule("service"), "--observe-only")
        self.eventually(lambda: self.metric("service_unmet_gain_cores", "service") > 0.05)
        self.stays(lambda: huge(service), 0)
        self.assertEqual([*self.folder.glob("journals/*"), *self.plans()], [])

    def test_the_budget_goes_to_the_greater_gain_and_is_never_exceeded(self):
        first, second = self.serve("first"), self.serve("second")
        second.send_signal(signal.SIGSTOP)
        daemon = self.daemon(huge_budget='"48M"')

        def both():
            # The one that gains is read first, so that a page that moves is not counted twice.
            late, early = huge(second), huge(first)
            self.assertLessEqual(early + late, 48)
            return early, late

        self.eventually(both, (48, 0))
        first.send_signal(signal.SIGSTOP)
        second.send_signal(signal.SIGCONT)
        self.eventually(both, (0, 48))
        # Its successor counts what it left.
        daemon.kill()
        daemon.wait()
        first.send_signal(signal.SIGCONT)
        self.daemon(huge_budget='"48M"')
        self.stays(lambda: huge(first) + huge(second) <= 48, True, 5)
        self.assertGreaterEqual(self.metric("huge_bytes"), 40 * MIB)
        self.end(first)
        self.end(second)

    def test_what_has_gone_cold_is_taken_back(self):
        service = self.serve("service")
        self.daemon(cold_after='"2s"')
        self.eventually(lambda: huge(service), 64)
        self.stays(lambda: huge(service), 64, 4)
        service.send_signal(signal.SIGSTOP)
        self.eventually(lambda: huge(service), 0)
        self.logs("nothing to gain")
        self.end(service)

    def test_a_rise_of_the_load_is_not_taken_for_an_effect(self):
        service = self.serve("service", "busier")
        self.daemon()
        self.eventually(lambda: (huge(service), len(self.plans())), (64, 1))
        self.stays(lambda: (huge(service), len(self.plans())), (64, 1), 8)
        self.end(service)

    def test_its_trace_replays_to_the_same_actions(self):
        service, daemon = self.serve("service"), self.daemon("", "--trace", "trace")
        self.eventually(lambda: (huge(service), len(self.plans())), (64, 1))
        self.end(daemon)
        self.assertIn('"SavePlan"', self.check(PAGEFIT, "replay", "--actions", "trace"))

    def test_the_service_that_gains_least_makes_way(self):
        first = self.serve("first")
        self.daemon(services=1)
        self.eventually(lambda: huge(first), 64)
        first.send_signal(signal.SIGSTOP)
        second = self.serve("second")
        self.eventually(lambda: (huge(first), huge(second)), (0, 64))
        self.logs("first: left, since other services gain more")

    def test_workers_in_shared_memory_are_one_service(self):
        self.serve("service", "shared")
        self.daemon()
        self.eventually(lambda: self.metric("service_huge_bytes", "service"), 64 * MIB)
        self.assertEqual(self.log.read_text().count("tuning process"), 1)

    @unittest.skipUnless(os.path.exists("/proc/pressure/memory"), "this kernel has no PSI")
    def test_it_waits_while_memory_is_short(self):
        service, psi = self.serve("service"), self.cover("/proc/pressure/memory", PSI.format(11))
        self.daemon(pressure='"10%"')
        self.logs("tuning process")
        self.stays(lambda: huge(service), 0)
        self.assertEqual(self.metric("pressed"), 1)
        psi.write_text(PSI.format(9))
        self.eventually(lambda: huge(service), 64)

    def test_a_restart_with_other_settings_takes_back_its_own_pages_only(self):
        own, daemon = self.serve("own"), self.daemon()
        self.eventually(lambda: huge(own), 64)
        self.end(daemon)
        visited = self.serve("visited")
        attach = [PAGEFIT, "attach", str(visited.pid), "--stall-limit=50ms"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        visit = self.spawn(*attach, env={"PAGEFIT_JOURNALS": "journals"}, **quiet)
        self.eventually(lambda: huge(visited), 64)
        self.end(visit)
        self.daemon("", "--observe-only")
        self.eventually(lambda: huge(own), 0)
        self.stays(lambda: huge(visited), 64)

    def test_a_page_that_a_fork_keeps_huge_stays_counted(self):
        service, daemon = self.serve("service"), self.daemon()
        self.eventually(lambda: self.metric("huge_bytes"), 64 * MIB)
        service.send_signal(signal.SIGUSR1)
        time.sleep(1)
        self.reload(daemon, huge_budget='"0"')
        self.stays(lambda: self.metric("huge_bytes") / MIB, 64)
        service.send_signal(signal.SIGUSR1)
        self.eventually(lambda: (huge(service), self.metric("huge_bytes")), (0, 0))

    def test_what_pagefit_has_started_is_left_to_it(self):
        self.daemon()
        record = [PAGEFIT, "record", "-o", "profile", "--", "./service", "private"]
        recorder = self.spawn(*record, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        recorder.stdout.readline()
        witness = self.serve("witness")
        self.eventually(lambda: huge(witness), 64)
        self.stays(lambda: self.log.read_text().count("tuning process"), 1)
        self.end(recorder)

    def test_undo_works_when_it_has_stopped(self):
        service, daemon = self.serve("service"), self.daemon()
        self.eventually(lambda: huge(service), 64)
        self.end(daemon)
        undo = [PAGEFIT, "attach", str(service.pid), "--undo"]
        self.check("env", "PAGEFIT_JOURNALS=journals", *undo)
        self.assertEqual(huge(service), 0)


class Rules(DaemonTest):
    def status(self):
        (tuner,) = json.loads(self.check(PAGEFIT, "status", "--json"))["tuners"] or [{}]
        return tuner

    def test_they_match_a_name_arguments_and_a_user_and_the_status_explains_the_rest(self):
        (self.folder / "linked").symlink_to("service")
        first, second = (self.serve("linked", "private", name) for name in ("first", "second"))
        rules = rule("linked", args="private sec", user="root", stall_limit="100ms") + rule("none")
        daemon = self.daemon(rules, others='"ignore"', stall_limit='"0.001ms"')
        words = [PAGEFIT, "daemon", "--check", "--config", "config"]
        done = subprocess.run(words, cwd=self.folder, capture_output=True, text=True, check=True)
        self.assertIn(f"line 8 selects linked ({second.pid})\n", done.stdout)
        self.assertIn("line 13 selects no running process", done.stderr)
        self.eventually(lambda: (huge(first), huge(second)), (0, 64))
        alone = {own["pids"][0]: own["reason"] for own in self.status()["left_alone"]}
        self.assertIn("no rule or annotation selects it", alone[first.pid])

        self.reload(daemon, rule("linked"))
        self.eventually(lambda: (huge(first), huge(second)), (64, 64))
        self.reload(daemon, rule("linked", args="first", mode="ignore") + rule("linked"))
        self.eventually(lambda: (huge(first), huge(second)), (0, 64))
        self.eventually(lambda: "line 7 ignores it" in self.check(PAGEFIT, "status"))

    def guarded(self, percent, counter="done_total"):
        source = ROOT / "crates/pagefit/tests/programs/counted.c"
        self.check("cc", "-O2", "-pthread", *["-DEMULATED"] * IS_EMULATED, "-o", "counted", source)
        service = self.spawn("./counted", percent, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        service.stdout.readline()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.spawn(sys.executable, "-m", "http.server", "-b", "127.0.0.1", "8000", **quiet)
        probe = ["bash", "-c", "until echo >/dev/tcp/127.0.0.1/8000; do sleep 0.1; done"]
        self.check(*probe)
        url = "http://127.0.0.1:8000/metrics"
        self.daemon(
            rule("counted", metric=url, counter=counter, period="200ms"), interval='"200ms"'
        )
        return service

    def test_a_guard_keeps_a_gain_and_exports_it_apart_from_the_estimate(self):
        service = self.guarded("300")
        self.logs("its guard measured work in each second +")
        self.eventually(lambda: huge(service), 32)
        series = r'measured_change_ratio.*measure="work",bound="mean"\} (.*)'
        self.eventually(lambda: bool(re.search(series, get(f"{ADDRESS}/metrics"))))
        self.assertAlmostEqual(float(re.findall(series, get(f"{ADDRESS}/metrics"))[0]), 2, delta=1)
        self.eventually(lambda: self.status()["services"][0]["measured"] is not None)

    def test_a_guard_reverts_a_loss(self):
        service = self.guarded("30", "wait")
        self.logs("left, since huge pages made its metric worse: mean latency +")
        self.stays(lambda: huge(service), 0, 2)
        self.assertEqual(self.metric("reverted"), 1)
        self.assertIn("made its metric worse", self.check(PAGEFIT, "status"))

    def test_a_guard_whose_metric_is_missing_changes_nothing(self):
        service = self.guarded("300", "missing")
        self.stays(lambda: huge(service), 0, 2)
        self.logs("left, since its guard gave no verdict")

    def test_a_service_that_forks_to_save_is_not_left_huge(self):
        saver, other = self.serve("saver", "writer"), self.serve("other")
        daemon = self.daemon()
        self.eventually(lambda: (huge(saver), huge(other)), (64, 64))
        self.eventually(lambda: self.metric("huge_bytes"), 128 * MIB)
        saver.send_signal(signal.SIGUSR1)
        self.eventually(lambda: self.metric("service_huge_bytes", "saver"), 0)
        saver.send_signal(signal.SIGUSR1)
        self.eventually(lambda: huge(saver), 64)
        self.end(daemon)
        self.assertEqual((huge(saver), huge(other)), (0, 64), self.log.read_text())


class Settings(DaemonTest):
    def test_settings_from_a_pipe_are_waited_for_and_outlast_a_reload(self):
        os.mkfifo(self.folder / "pipe")
        words = [PAGEFIT, "daemon", "--config", "pipe", "--state", "state"]
        with self.log.open("w") as log:
            daemon = self.spawn(*words, env={"PAGEFIT_JOURNALS": "journals"}, stderr=log)
        self.stays(self.log.read_text, "", 1)
        (self.folder / "pipe").write_text('huge_budget = "8M"\nothers = "ignore"\n')
        self.logs("serving")
        daemon.send_signal(signal.SIGHUP)
        self.logs("only a regular file can be read again")
        self.eventually(lambda: self.metric("config_refused"), 1)
        self.assertEqual(self.metric("huge_budget_bytes"), 8 * MIB)

    def test_a_pipe_whose_writer_gave_nothing_is_refused(self):
        words = [PAGEFIT, "daemon", "--check", "--config", "/dev/stdin"]
        done = subprocess.run(words, input="", capture_output=True, text=True, check=False)
        self.assertEqual((done.returncode, done.stdout), (1, ""))
        self.assertIn("nothing in it", done.stderr)

    def test_it_says_so_where_it_cannot_sample(self):
        self.check("cc", "-o", "deny", ROOT / "bench/programs/deny.c")
        self.cover("/proc/sys/kernel/perf_event_paranoid", "3\n")
        service = self.serve("service")
        self.daemon(under=["./deny", "perf_event_open,ptrace", "errno"])
        self.logs("fix: give it CAP_SYS_ADMIN")
        self.eventually(lambda: self.metric("service_obstructed", "service"), 1)
        self.logs("service: left, since it cannot be sampled")
        self.assertEqual(huge(service), 0)


class Plans(DaemonTest):
    def planned(self):
        return sum(json.loads(plan.read_text())["bytes"] for plan in self.plans())

    def learn(self, *scenario, **how):
        """A daemon that has saved the plan of a service which has since ended."""
        service, daemon = self.serve("service", *scenario, **how), self.daemon()
        self.eventually(lambda: self.planned() > 56 * MIB)
        self.end(service)
        return daemon

    def test_a_restarted_service_gets_its_hot_memory_without_samples(self):
        self.end(self.learn())
        # No sweep comes in time, so only the plan can explain it.
        self.daemon(interval='"1h"')
        time.sleep(0.5)
        service = self.serve("service")
        service.send_signal(signal.SIGSTOP)
        self.eventually(lambda: huge(service) >= 56)
        self.logs("from its plan")
        # It fails if its cold half is huge.
        self.end(service)

    @unittest.skipIf(IS_EMULATED, "it needs a real core")
    def test_memory_that_filled_on_credit_is_no_debt_after_a_restart(self):
        self.check("cc", "-O2", "-o", "pattern", ROOT / "bench/programs/pattern.c")
        job, daemon = ["./pattern", "uniform", "512", "99999"], self.daemon()
        first = self.spawn(*job)
        self.eventually(lambda: self.planned() > 400 * MIB)
        first.kill()
        self.logs("it has ended")
        second = self.spawn(*job)
        self.eventually(lambda: huge(second) > 400)
        self.logs("from its plan")
        time.sleep(2)
        self.end(daemon)
        self.daemon(interval='"1h"')
        self.eventually(lambda: self.metric("huge_bytes") > 400 * MIB)
        self.assertLess(self.metric("added_bytes"), 32 * MIB)

    def test_a_kill_or_a_full_disk_leaves_the_plans_whole(self):
        self.state.mkdir()
        self.check("mount", "-t", "tmpfs", "-o", "size=64k,mode=700", "none", "state")
        self.addCleanup(self.check, "umount", "--lazy", "state")
        daemon = self.learn()
        (plan,) = self.plans()
        saved = plan.read_bytes()
        subprocess.run("cat /dev/zero >state/full 2>&-", shell=True, cwd=self.folder, check=False)
        service = self.serve("service")
        self.eventually(lambda: self.metric("save_failing"), 1)
        self.assertEqual((plan.read_bytes(), huge(service)), (saved, 64))
        self.end(daemon)
        (self.state / "full").unlink()
        # strace kills it at each step of a save.
        for step in ("-e inject=fsync", f"-P {plan} -e inject=/^rename"):
            words = f"strace -o /dev/null {step}:signal=KILL"
            words += f" {PAGEFIT} daemon --config config --state state"
            env = {"PAGEFIT_JOURNALS": "journals", "PATH": "/usr/bin"}
            killed = self.spawn(*words.split(), env=env, stderr=subprocess.DEVNULL)
            self.assertEqual(killed.wait(60), -signal.SIGKILL)
            self.assertEqual((plan.read_bytes(), len(list(self.state.iterdir()))), (saved, 2))
        self.daemon()
        self.eventually(lambda: (self.metric("plans"), self.metric("huge_bytes")), (1, 64 * MIB))
        self.eventually(lambda: list(self.state.iterdir()), [plan])
        self.end(service)

    def test_a_damaged_plan_is_reported_and_replaced(self):
        self.learn()
        (plan,) = self.plans()
        plan.write_text(plan.read_text()[:99])
        self.serve("service")
        self.logs("cut short")
        self.eventually(lambda: plan.read_text().endswith("}\n"))

    @unittest.skipUnless(IS_ROOT, "only root can be two users")
    def test_one_users_plan_is_not_anothers(self):
        self.end(self.learn(user=1001))
        self.daemon(interval='"1h"')
        time.sleep(0.5)
        other = self.serve("service", user=1002)
        self.stays(lambda: huge(other), 0)
        own = self.serve("service", user=1001)
        self.eventually(lambda: huge(own) >= 56)
        self.assertEqual(huge(other), 0)


class Trust(DaemonTest):
    @unittest.skipUnless(IS_ROOT, "only root can be two users")
    def test_a_selected_process_brings_in_no_child_of_another_user(self):
        parent = self.serve("service", "switching")
        self.daemon("[[rule]]\nuid = 0\n", others='"ignore"')
        self.eventually(lambda: self.metric("huge_bytes"), 64 * MIB)
        parent.send_signal(signal.SIGUSR1)
        self.stays(lambda: self.metric("huge_bytes"), 64 * MIB, 5)
        self.assertEqual(self.metric("service_processes", "service"), 1)
        with open(f"/proc/{parent.pid}/task/{parent.pid}/children") as children:
            self.assertEqual(os.stat(f"/proc/{int(children.read())}").st_uid, 1001)

    def test_a_process_that_becomes_another_program_is_let_go(self):
        self.end(self.serve("other"))
        process = self.serve("chosen", "becoming", "./other")
        self.daemon(rule("chosen"), others='"ignore"')
        self.eventually(lambda: huge(process), 64)
        process.send_signal(signal.SIGUSR1)
        self.logs("chosen: left")
        self.stays(lambda: huge(process), 0)
        self.assertIsNone(process.poll())

    @unittest.skipUnless(IS_ROOT, "only root can be two users")
    def test_a_process_that_becomes_another_user_is_let_go(self):
        process = self.serve("service", "dropping")
        self.daemon("[[rule]]\nuid = 0\n", others='"ignore"')
        self.eventually(lambda: huge(process), 64)
        process.send_signal(signal.SIGUSR1)
        self.logs("service: left")
        self.eventually(lambda: huge(process), 0)
        self.stays(lambda: (process.poll(), huge(process)), (None, 0))

    def test_a_process_that_moves_to_another_cgroup_is_let_go(self):
        process = self.serve("service")
        cgroup = self.cover(f"/proc/{process.pid}/cgroup", "0::/chosen\n")
        self.daemon('[[rule]]\ncgroup = "/chosen"\n', others='"ignore"')
        self.eventually(lambda: huge(process), 64)
        cgroup.write_text("0::/other\n")
        self.logs("service: left")
        # It is found again by its journal, as one that is not to be tuned.
        self.eventually(lambda: huge(process), 0)
        self.end(process)

    def test_it_opens_no_file_but_the_executable_and_writes_only_its_own(self):
        self.serve("service")
        trace = ["/usr/bin/strace", "-Dfzy", "-o", "trace", "-e", "trace=/^(open|creat)"]
        daemon = self.daemon(under=trace)
        self.eventually(lambda: len(self.plans()), 1)
        self.end(daemon)
        # Those before its settings are the loader's. O_PATH reads nothing.
        calls = (self.folder / "trace").read_text().split('"config"', 1)[1].splitlines()[1:]
        opened = [re.search(r"(O_[A-Z_|]+).* = \d+<(.*)>", c) for c in calls if "O_PATH" not in c]
        own = (str(self.state), str(self.folder / "journals"))
        files = {found.groups() for found in opened if found and not found[2].startswith(own)}
        others = {path for _, path in files if not path.startswith(("/proc", "/sys/"))}
        self.assertEqual(others, {str(self.folder / "service")})
        self.assertEqual([file for file in files if not file[0].startswith("O_RDONLY")], [])

    def test_shared_memory_that_it_may_only_read_is_left_alone(self):
        reader, witness = self.serve("service", "reader"), self.serve("witness")
        self.daemon()
        self.eventually(lambda: huge(witness), 64)
        self.logs("nothing to gain")
        self.assertEqual(huge(reader), 0)

    def test_odd_names_stay_text_and_name_no_file(self):
        self.serve('..a"} 1\npagefit_x{\x1b[2J\\é' + "y" * 200)
        self.daemon()
        self.eventually(lambda: len(self.plans()), 1)
        self.assertRegex(self.plans()[0].name, r"^[-0-9a-f]+\.plan$")
        self.assertRegex(get(f"{ADDRESS}/metrics"), r'name="\.\.a___1_pagefit_x___2J__y{56}"')
        self.assertNotIn("\x1b", self.log.read_text())

    def test_state_that_others_could_write_is_refused(self):
        self.configure()
        self.state.mkdir()
        (self.folder / "link").symlink_to("state")
        for name, mode in (("state", 0o777), ("link", 0o700)):
            self.state.chmod(mode)
            words = [PAGEFIT, "daemon", "--config", "config", "--state", name]
            refused = self.spawn(*words, stderr=subprocess.PIPE, text=True)
            self.assertIn("cannot keep the plans", refused.communicate(timeout=10)[1])

    def test_a_second_daemon_is_refused(self):
        self.daemon(listen='"127.0.0.1:0"')
        words = [PAGEFIT, "daemon", "--config", "config", "--state", "other"]
        second = self.spawn(*words, env={"PAGEFIT_JOURNALS": "journals"}, stderr=subprocess.PIPE)
        self.assertIn(b"another pagefit daemon", second.communicate(timeout=10)[1])

    def test_silent_and_garbled_clients_do_not_block_the_endpoint(self):
        self.daemon()
        for request in (b"", b"GET /", b"\xff\x00\n\n", b"x" * 9000, b"POST /metrics x\r\n\r\n"):
            self.enterContext(socket.create_connection(ADDRESS.split(":"))).sendall(request)
        self.assertEqual(get(f"{ADDRESS}/health"), "ok\n")

    def test_health_is_answered_however_many_connections_are_idle(self):
        daemon = self.daemon()
        for count in range(1, 801):
            client = self.enterContext(socket.create_connection(ADDRESS.split(":"), timeout=5))
            client.sendall(b"GET /metrics HTTP/1.1\r\n" * (count % 2))
            if count % 40 == 0:
                began = time.monotonic()
                self.assertEqual(get(f"{ADDRESS}/health"), "ok\n")
                # The DaemonSet's probe waits for this long.
                self.assertLess(time.monotonic() - began, 5)
        self.assertLess(len(os.listdir(f"/proc/{daemon.pid}/fd")), 100)
