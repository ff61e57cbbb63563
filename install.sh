#!/bin/sh
# Install, upgrade or remove cni-order. This finds a Python; deploy/installer/install.py does the work.
#
#   install.sh [--bin-dir DIR] [--lib-dir DIR] [--python EXE] [--no-service] [--uninstall]
set -eu
here=$(dirname "$(readlink -f "$0")")

python=
previous=
for argument in "$@"; do
    case $argument in --python=*) python=${argument#*=} ;; esac
    if [ "$previous" = --python ]; then python=$argument; fi
    previous=$argument
done

usable() { "$1" -ISc 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; }

if [ -z "$python" ]; then
    # The system's Python first: it doesn't vanish with somebody's home folder. A version only if python3 is too old.
    for candidate in /usr/bin/python3 python3 /usr/bin/python3.1[0-9] /usr/local/bin/python3.1[0-9]; do
        if usable "$candidate"; then
            python=$candidate
            break
        fi
    done
fi
if [ -z "$python" ] || ! usable "$python"; then
    echo "install.sh: ${python:-python3} is missing or older than Python 3.10; name another with --python" >&2
    exit 1
fi
exec "$python" -EsB "$here/deploy/installer/install.py" "$@"
