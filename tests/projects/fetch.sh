#!/bin/bash
# Fetches public projects, with what their tests need, into the folder $1. Needs Debian's apt and npm.
set -euo pipefail
pip=$PWD/.venv/bin/pip
rm -rf "$1"
mkdir -p "$1"/{wheels,downloads/lists/partial}
cd "$1/downloads"
unpack() { mkdir "../$1" && tar -xf "$2" -C "../$1" --strip-components 1 --no-same-owner; }

for project in click==8.5.1 flask==3.1.3 markupsafe==3.0.4 pexpect==4.9.0; do
  "$pip" download --quiet --no-deps --no-binary "${project%%=*}" "$project"
  unpack "${project%%=*}" "${project/==/-}.tar.gz"
done
"$pip" download --quiet --dest ../wheels pytest==8.4.2 pytest-rerunfailures==16.1 setuptools wheel \
  flit_core==3.12.0 flask[async,dotenv]==3.1.3 ptyprocess

for project in minimist@1.2.8 fastq@1.17.1; do
  unpack "${project%%@*}" "$(npm pack --silent "$project")"
  # Their other development dependencies are linters, which the tests do not need.
  (cd "../${project%%@*}" && npm pkg delete devDependencies && npm install --silent --ignore-scripts tape@5.9.0)
done

# Debian's source packages, through a list of sources of our own.
apt-get indextargets --format 'deb-src [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(REPO_URI) $(RELEASE) main' \
  'Origin: Debian' 'Label: Debian' | sort -u >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o "Dir::State::Lists=$PWD/lists"
  -o "Dir::Cache=$PWD" -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update
for project in lz4 libcommons-codec-java; do
  "${apt[@]}" source --download-only "$project"
  dpkg-source -q --skip-patches --no-check --no-copy -x "$project"_*.dsc "../$project"
done
# Its Rust and Go libraries are shipped as source, tests included.
apt-get -qq -o APT::Sandbox::User="$(id -un)" download librust-semver-dev golang-github-spf13-pflag-dev \
  junit4 libhamcrest-java libcommons-lang3-java
for package in *.deb; do dpkg-deb -x "$package" .; done
mv usr/share/cargo/registry/semver-* ../semver
mv usr/share/gocode/src/github.com/spf13/pflag ../pflag
mkdir ../libcommons-codec-java/lib
cp usr/share/java/{junit4,hamcrest,commons-lang3}.jar ../libcommons-codec-java/lib
cd ..
rm -r downloads
touch fetched
