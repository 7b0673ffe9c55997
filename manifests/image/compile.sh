#!/bin/sh
# Compiles the image's binary, which has no sandbox. Another architecture needs Debian's crossbuild-essential-ARCH.
set -eu
case $#:${1-} in
    2:amd64) machine=x86_64 ;;
    2:arm64) machine=aarch64 ;;
    *) echo "usage: $0 amd64|arm64 OUTPUT" >&2; exit 2 ;;
esac

target=$machine-unknown-linux-gnu
compiler=$machine-linux-gnu-gcc
rustup target add "$target"
# aws-lc and mimalloc need only a C compiler.
TARGET_CC=$compiler cargo build --release --locked --package berth --no-default-features \
    --target "$target" --config "target.$target.linker='$compiler'"
cp "target/$target/release/berth" "$2"
