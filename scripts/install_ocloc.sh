#!/usr/bin/env bash
# Unpacks Intel's offline GPU compiler from Debian sid into a folder, and leaves the system's packages alone.
# conda-forge has none, and Debian 12's predates Battlemage. FOLDER/bin/ocloc runs it on sid's own C library.
set -euo pipefail
prefix=$(realpath -m "${1:-$HOME/.cache/ferrule/ocloc}")
[ -x "$prefix/bin/ocloc" ] && exit

mkdir -p "$prefix"/{bin,root,apt/lists/partial,apt/archives/partial}
mirror=$(apt-get update --print-uris | sed -n "s|^'\(.*/debian\)/dists/.*|\1|p" | sed -n 1p) || true
if [ -z "$mirror" ]; then
  command -v ocloc > /dev/null && exit
  echo "install_ocloc.sh needs a Debian system; elsewhere, put ocloc 25 or later on PATH" >&2
  exit 1
fi
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" > "$prefix/apt/sources.list"
: > "$prefix/apt/status"
apt=(apt-get -qq -o Dir::Etc::SourceList="$prefix/apt/sources.list" -o Dir::Etc::SourceParts=-
  -o Dir::State::Lists="$prefix/apt/lists" -o Dir::State::Status="$prefix/apt/status" -o Dir::Cache="$prefix/apt"
  -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1)
"${apt[@]}" update
"${apt[@]}" install -y --download-only --no-install-recommends intel-ocloc libigc2 libigdfcl2 libigc2-tools
for package in "$prefix"/apt/archives/*.deb; do dpkg-deb -x "$package" "$prefix/root"; done
rm -r "$prefix/apt"

libraries=$prefix/root/usr/lib/x86_64-linux-gnu
program=$(find "$prefix/root/usr/bin" -name 'ocloc*' -type f | sed -n 1p)
printf '#!/usr/bin/env bash\nexec %q --library-path %q %q "$@"\n' \
  "$libraries/ld-linux-x86-64.so.2" "$libraries:$libraries/intel-opencl" "$program" > "$prefix/bin/ocloc"
chmod +x "$prefix/bin/ocloc"
