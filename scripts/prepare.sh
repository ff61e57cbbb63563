# shellcheck shell=sh
# Set-up shared by the scripts beside this file, which source it from the project's root.

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# need_packages NAME...: install those of these Debian packages that are missing.
need_packages() {
    for package in "$@"; do
        shift
        if [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" != installed ]; then
            set -- "$@" "$package"
        fi
    done
    [ $# -gt 0 ] || return 0
    echo "Installing $*" >&2
    as_root apt-get update -qq >&2
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" >&2
}

# use_suite SUITE: set $apt to the options that give apt a state of its own, for that Debian suite.
use_suite() {
    state=$PWD/.cache/apt/$1
    mkdir -p "$state/lists/partial"
    touch "$state/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian $1 main" \
        >"$state/sources.list"
    apt="-qq -o Dir::Etc::sourcelist=$state/sources.list -o Dir::Etc::sourceparts=- -o Dir::Cache=$state
        -o Dir::State::lists=$state/lists -o Dir::State::status=$state/status -o APT::Sandbox::User=root"
    case " ${updated_suites:-} " in *" $1 "*) return 0 ;; esac
    # shellcheck disable=SC2086
    apt-get $apt update
    updated_suites="${updated_suites:-} $1"
}

# need_from SUITE PACKAGE: unpack a package of that suite into .cache/tools, without installing it.
need_from() {
    folder=$PWD/.cache/tools/$2-$1
    [ -e "$folder/fetched" ] && return 0
    rm -rf "$folder"
    mkdir -p "$folder"
    use_suite "$1"
    # shellcheck disable=SC2086
    (cd "$folder" && apt-get $apt download "$2" && dpkg-deb -x ./*.deb . && rm ./*.deb && touch fetched)
}

# need_from_conda NAME=VERSION...: install each of these conda-forge packages into .cache/tools/NAME-VERSION.
need_from_conda() {
    for wanted in "$@"; do
        folder=$PWD/.cache/tools/$(echo "$wanted" | tr '=' -)
        [ -e "$folder/fetched" ] && continue
        need_micromamba
        rm -rf "$folder"
        micromamba create -q -y -p "$folder" --override-channels -c conda-forge "$wanted"
        touch "$folder/fetched"
    done
}

need_micromamba() {
    command -v micromamba >/dev/null && return 0
    echo "$0 needs micromamba: https://mamba.readthedocs.io" >&2
    exit 1
}

need_plugins() {
    need_packages containernetworking-plugins iptables nftables iproute2 python3 python3-venv "$@"
}

# need_venv DIR PYTHON: the locked development tools, and in .cache/wheels what an install needs offline.
need_venv() {
    stamp=$(cat requirements.lock requirements-dev.lock | cksum)
    if [ "$(cat "$1/stamp" 2>/dev/null)" != "$stamp" ]; then
        echo "Making $1" >&2
        "$2" -m venv --clear "$1"
        "$1/bin/pip" install -qq -r requirements-dev.lock
        echo "$stamp" >"$1/stamp"
    fi
    "$1/bin/python" -B deploy/installer/wheels.py
    set -- "$1" .cache/wheels/flit_core-*
    [ -e "$2" ] || "$1/bin/pip" download -qq -d .cache/wheels 'flit_core>=3.11,<4'
}

# isolated COMMAND...: run as root, in network and mount namespaces with no link to the machine's network.
isolated() {
    as_root unshare --net --mount env PYTHONDONTWRITEBYTECODE=1 CI="${CI:-}" "$@"
}
