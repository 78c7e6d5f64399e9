#!/bin/sh
# source.sh PACKAGE...
# Unpacks the upstream source of each Debian package into a folder of its name. It needs no root.
set -eu
mkdir -p lists/partial
# shellcheck disable=SC2016 # apt fills these in.
apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Origin: Debian' |
	sort -u >sources.list
apt="apt-get -qq -oDir::State::Lists=$PWD/lists -oDir::Cache=$PWD -oAPT::Sandbox::User=$(id -un)
	-oDir::Etc::SourceList=$PWD/sources.list -oDir::Etc::SourceParts=/dev/null"
$apt update
$apt source --download-only "$@"
for package; do
	mkdir "$package"
	tar -xf "$package"_*.orig.tar.?z -C "$package" --strip-components=1
done
