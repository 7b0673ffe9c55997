#!/bin/sh
# Fills DIR with all that berth's image holds: the binary, the libraries that it loads, and the CAs that sign AWS.
set -eu
[ $# -eq 2 ] || { echo "usage: $0 BINARY DIR" >&2; exit 2; }

# ldd lists the dynamic loader too. It fails for a binary of another architecture.
libraries=$(ldd "$1")
case $libraries in *"not found"*) echo "$1 lacks a library:$libraries" >&2; exit 1 ;; esac

install -D -m 755 "$1" "$2/berth"
for file in $(echo "$libraries" | grep -o '/[^ ]*') /etc/ssl/certs/ca-certificates.crt; do
    install -D -m 755 "$file" "$2$file"
done
