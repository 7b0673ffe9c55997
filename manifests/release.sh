#!/bin/sh
# Packs a binary of berth with its manual and manifests, as DIR/berth-VERSION-linux-ARCH.tar.gz and a checksum.
set -eu
[ $# -eq 2 ] || { echo "usage: $0 BINARY DIR" >&2; exit 2; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
project=$(dirname "$0")/..
install -D -m 755 "$1" "$work/root/berth"
version=$("$work/root/berth" --version)
name=berth-${version#berth }-linux-$(uname -m)

# kubectl finds its plugins by this name.
ln -s berth "$work/root/kubectl-berth"
for path in README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs manifests; do
    cp -R "$project/$path" "$work/root"
done
mv "$work/root" "$work/$name"
mkdir -p "$2"
tar -czf "$2/$name.tar.gz" --owner=0 --group=0 -C "$work" "$name"
cd "$2"
sha256sum "$name.tar.gz" | tee "$name.tar.gz.sha256"
