"""lab/run's contract, and pagefit in its guests."""

import tempfile
from pathlib import Path

from host.arch import ARM64, X86_64
from host.guest import Machine, boot
from host.packaged import NotInDebianError

from .support import GuestTest, debug_guest, lab_run, only_in_full


class Contract(GuestTest):
    def test_streams_status_arguments_and_copies_arrive(self):
        odd = "a 'b' \"c\" $d;\n*"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in put").write_bytes(b"\0\xff\r\n")
            script = 'cat "in put"; printf %s "$1" >/dev/stderr; sleep 600 & exit 7'
            options = ["--kernel", "debug", "--copy", f"{folder}/in put"]
            done = lab_run(*options, "--", "sh", "-c", script, "sh", odd)
        self.assertEqual((done.returncode, done.stdout), (7, b"\0\xff\r\n"))
        self.assertTrue(done.stderr.endswith(odd.encode()), done.stderr)

    def test_a_kernel_warning_fails_a_command_that_succeeds(self):
        done = lab_run("--kernel", "debug", "--", "mutate", "flush", "64K")
        self.assertEqual(done.returncode, 125)
        self.assertIn(b"the kernel warned", done.stderr)

    def test_a_guest_that_dies_is_no_success(self):
        done = lab_run("--kernel", "debug", "--", "reboot", "-f")
        self.assertEqual(done.returncode, 125)
        self.assertIn(b"stopped before the command ended", done.stderr)

    def test_a_mistyped_request_or_size_is_no_success(self):
        calls = ("lab-ask chekc", "lab-ask process 99999", "footprint heap 1G", "census false")
        script = "".join(f"{call} >/dev/null 2>&1 || echo $?; " for call in calls)
        self.assertEqual(self.succeeded(debug_guest(script)).split(), ["2", "1", "1", "1"])

    def test_wrong_calls_are_refused(self):
        missing = (["--copy", "/no/such/file"], ["--kernel", "no-such.deb"], ["--kernel", "6.1"])
        missing += (["--pagefit", "/no/such/file"],)
        for option in (["--memory", "2"], ["--memory", "1M"], ["--console", "/"], *missing):
            done = lab_run(*option, "--", "true")
            self.assertEqual(done.returncode, 2)
            self.assertIn(option[0].encode(), done.stderr.splitlines()[-1])


class Attach(GuestTest):
    def test_access_bits_and_top(self):
        tests = "access_bits_find_the_pages_in_use top_ranks_a_whole_machine"
        self.assertEqual(self.succeeded(debug_guest(f"attach-tests {tests}")).count("ok  "), 2)

    @only_in_full
    def test_every_case_on_the_series_and_on_the_oldest_kernel(self):
        for machine in (Machine(timeout=900), Machine(X86_64, "debian-6.1", timeout=900)):
            try:
                self.assertIn("access_bits", self.succeeded(boot(machine, ["attach-tests"])))
            except NotInDebianError as error:
                self.skipTest(str(error).splitlines()[0])


class Settings(GuestTest):
    def test_pagefit_finds_and_uses_the_series(self):
        text = self.succeeded(debug_guest("settings-tests series 2>&1"))
        self.assertIn("32 MiB pages", text)

    @only_in_full
    def test_a_million_blocking_calls_on_arm64(self):
        script = "CALLS=1000000 settings-tests series 2>&1"
        text = self.succeeded(boot(Machine(kernel="debian-6.12"), ["sh", "-c", script]))
        self.assertEqual(text.count("no call is cut short"), 2)

    def passes_under_each_setting(self, arch, kernel):
        """Not on the debug kernel, whose collapses are so slow that pagefit backs off."""
        try:
            outcome = boot(Machine(arch, kernel, timeout=900), ["settings-tests"])
        except NotInDebianError as error:
            self.skipTest(str(error).splitlines()[0])
        self.assertIn("THP never is respected", self.succeeded(outcome))

    @only_in_full
    def test_a_kernel_that_the_host_cannot_read_is_not_called_checked(self):
        done = lab_run("--arch", "x86_64", "--", "lab-ask", "check")
        self.assertEqual((done.returncode, done.stdout), (3, b""))

    @only_in_full
    def test_each_setting_on_the_series_for_arm64(self):
        self.passes_under_each_setting(ARM64, "pagefit")

    @only_in_full
    def test_each_setting_on_the_series_for_x86(self):
        self.passes_under_each_setting(X86_64, "pagefit")

    @only_in_full
    def test_each_setting_on_the_oldest_kernel_that_pagefit_supports(self):
        self.passes_under_each_setting(X86_64, "debian-6.1")

    @only_in_full
    def test_each_setting_on_debians_x86_kernel(self):
        self.passes_under_each_setting(X86_64, "debian-6.12")

    @only_in_full
    def test_each_setting_on_debians_arm64_kernel(self):
        self.passes_under_each_setting(ARM64, "debian-6.12")
