# packaging/rpm/build gives the version, the static binary and the manuals.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name: pagefit
Version: %{version}
Release: 1
Summary: Right-sized pages for any Linux program
License: MIT OR Apache-2.0
Group: Applications/System
Packager: pagefit <pagefit@localhost>

%description
pagefit finds the memory that misses the TLB, and gives it huge pages within a
memory budget. Its daemon reports which services on a machine would gain, and
tunes them once it is told to.

%install
share=%{buildroot}/usr/share
install -D %{binary} %{buildroot}/usr/bin/pagefit
install -Dm644 -t %{buildroot}/usr/lib/systemd/system packaging/deb/pagefit.service
install -Dm644 -t $share/pagefit packaging/prometheus/*
install -Dm644 -t $share/doc/pagefit CHANGELOG.md docs/*.*
install -Dm644 -t $share/doc/pagefit/reference docs/reference/*
install -Dm644 -t $share/doc/pagefit/research docs/research/*
install -Dm644 -t $share/licenses/pagefit LICENSE-*
install -Dm644 -t $share/man/man1 %{manuals}/man/man1/*
gzip -n $share/man/man1/*
install -Dm644 -t $share/bash-completion/completions %{manuals}/bash-completion/completions/*
install -Dm644 -t $share/fish/vendor_completions.d %{manuals}/fish/vendor_completions.d/*
install -Dm644 -t $share/zsh/site-functions %{manuals}/zsh/vendor-completions/*
install -m644 crates/daemon/src/defaults.toml $share/pagefit/daemon.toml
install -Dm644 crates/daemon/src/defaults.toml %{buildroot}/etc/pagefit/daemon.toml
sed -i 's/^#observe_only = false$/observe_only = true/' %{buildroot}/etc/pagefit/daemon.toml

%post
if [ "$1" = 1 ]; then
	systemctl --no-reload enable pagefit.service >/dev/null 2>&1 || true
	echo "pagefit only observes. To tune, set observe_only = false in /etc/pagefit/daemon.toml,"
	echo "and run: systemctl reload pagefit"
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload || true
	if [ "$1" = 1 ]; then verb=start; else verb=try-restart; fi
	systemctl $verb pagefit.service || true
fi

%preun
if [ "$1" = 0 ]; then
	systemctl disable --now pagefit.service >/dev/null 2>&1 || true
fi

%files
/usr/bin/pagefit
/usr/lib/systemd/system/pagefit.service
/usr/share/pagefit
/usr/share/bash-completion/completions/pagefit
/usr/share/fish/vendor_completions.d/pagefit.fish
/usr/share/zsh/site-functions/_pagefit
%doc /usr/share/doc/pagefit
%doc /usr/share/man/man1/*
%license /usr/share/licenses/pagefit
%dir /etc/pagefit
%config(noreplace) /etc/pagefit/daemon.toml
