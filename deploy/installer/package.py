"""Build a .deb and an .rpm, which need no network to install."""

from __future__ import annotations

import argparse
import gzip
import os
import shutil
import sys
import tempfile
import time
from email.utils import formatdate
from pathlib import Path
from string import Template

import dropins
import manual
import release
import units
import wheels
from source import DEPLOY, INSTALLER, SOURCE, VERSION, InstallError, run

# Not /usr/lib/cni-order itself, which is where install.sh goes when its plugin folder is /usr/lib/cni.
_LIB = Path("/usr/lib/cni-order/package")
# Files are put in place in the order of their names. This one sorts after any release's, so it leads to a whole one.
_CURRENT = _LIB / "selected"
_EXECUTABLE = Path("/opt/cni/bin/cni-order")
_SYSTEM_PYTHON = "/usr/bin/python3"


class _Text(Template):
    """A template whose fields begin with @@, since the shell scripts in distro/ are full of $."""

    delimiter = "@@"


def main() -> int:
    """Build both packages as the command line asks, print their paths, and return the exit status."""
    parser = argparse.ArgumentParser("scripts/package", description=__doc__, allow_abbrev=False)
    parser.add_argument("--arch", choices=wheels.MACHINES, default="amd64", help="(default: amd64)")
    parser.add_argument("--output", metavar="DIR", type=Path, default=SOURCE / "dist", help="(default: dist)")
    parser.add_argument(
        "--python", metavar="PATH", default=_SYSTEM_PYTHON, help=f"the nodes' Python (default: {_SYSTEM_PYTHON})"
    )
    args = parser.parse_args()
    if args.python not in (_SYSTEM_PYTHON, *(f"/usr/bin/python{version}" for version in wheels.PYTHONS)):
        parser.error(f"--python must be {_SYSTEM_PYTHON}, or one version of it such as /usr/bin/python3.12")
    os.umask(0o022)
    target = wheels.Platform(wheels.MACHINES[args.arch])
    fields = {
        "version": VERSION,
        "arch": args.arch,
        "machine": target.machine,
        "python": args.python,
        "deb_python": "python3 (>= 3.10)" if args.python == _SYSTEM_PYTHON else Path(args.python).name,
        "rpm_python": "python3 >= 3.10" if args.python == _SYSTEM_PYTHON else args.python,
        "release": release.digest(target),
        "lib": str(_LIB),
        "executable": str(_EXECUTABLE),
        "patience": str(release.SECONDS_FOR_CONFLISTS),
        "unchecked": release.CONFLISTS_UNCHECKED,
        "maintainer": "The cni-order project <maintainers@cni-order.example>",
        "date": formatdate(int(os.environ.get("SOURCE_DATE_EPOCH", time.time()))),
        "reload": dropins.RELOAD.read_text().partition("\n\n")[2].rstrip(),
        "neighbours": "\n".join(f"/usr/lib/{name}" for name in dropins.names()),
    }
    fields["hooks"] = _fill("hooks.sh", fields).partition("\n\n")[2]
    try:
        with tempfile.TemporaryDirectory() as scratch:
            wheel_files = wheels.gather(Path(scratch), target)
            args.output.mkdir(parents=True, exist_ok=True)
            for build in (_build_deb, _build_rpm):
                root = Path(scratch, build.__name__, "root")
                _lay_out(root, wheel_files, fields)
                built = build(root, fields)
                print(shutil.copyfile(built, args.output / built.name))
    except (InstallError, OSError) as error:
        print(f"scripts/package: {error}", file=sys.stderr)
        return 1
    return 0


def _fill(name: str, fields: dict[str, str]) -> str:
    """The text of a template in distro/, with its fields filled in."""
    return _Text((INSTALLER / "distro" / name).read_text()).substitute(fields)


def _write(path: Path, content: str | bytes, mode: int = 0o644) -> None:
    """Write a file with this mode, making its folders. It is compressed if its name ends in .gz."""
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data, mtime=0) if path.suffix == ".gz" else data)
    path.chmod(mode)


def _lay_out(root: Path, wheel_files: list[Path], fields: dict[str, str]) -> None:
    """Put the files that both packages hold under `root`, at the paths where they will be installed."""
    lib, docs = root / _LIB.relative_to("/"), root / "usr/share/doc/cni-order"
    release.assemble(lib / fields["release"], wheel_files)
    (lib / _CURRENT.name).symlink_to(fields["release"])
    _write(root / _EXECUTABLE.relative_to("/"), release.launcher(fields["python"], _CURRENT, release.BY_PACKAGE), 0o755)
    (root / "usr/bin").mkdir()
    (root / "usr/bin/cni-order").symlink_to(_EXECUTABLE)
    for path in dropins.names():
        _write(root / "usr/lib" / path, (dropins.SHIPPED / path).read_bytes())
    _write(root / "usr/share/man/man8/cni-order.8.gz", manual.page())
    _write(root / "usr/share/bash-completion/completions/cni-order", manual.completion("bash"))
    release.copy("schema/cni-order.schema.json", root / "usr/share/cni-order")
    for name in ("README.md", "CHANGELOG.md", "SECURITY.md", "docs", "netconf-examples", "deploy/prometheus"):
        release.copy(name, docs)
    (docs / "deploy").mkdir()
    (docs / "deploy/prometheus").symlink_to("../prometheus")  # The manual links to the alerts by their path in a clone.
    _write(docs / "copyright", _fill("copyright", fields))


def _add_units(folder: Path) -> None:
    """Make the folder, and copy the systemd units into it."""
    shutil.copytree(DEPLOY / "systemd", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)


def _build_deb(root: Path, fields: dict[str, str]) -> Path:
    """Add Debian's own files to the tree at `root`, build the .deb from it, and return its path."""
    _add_units(root / "lib/systemd/system")
    _write(root / "usr/share/zsh/vendor-completions/_cni-order", manual.completion("zsh"))
    _write(root / "usr/share/doc/cni-order/changelog.gz", _fill("changelog", fields))
    _write(root / "usr/share/lintian/overrides/cni-order", _fill("lintian-overrides", fields))
    files = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    kilobytes = sum(path.stat().st_size // 1024 + 1 for path in files)
    _write(root / "DEBIAN/control", _fill("control", fields | {"size": str(kilobytes)}))
    for script in ("postinst", "prerm", "postrm"):
        _write(root / "DEBIAN" / script, _fill(script, fields), 0o755)
    package = root.with_name(f"cni-order_{VERSION}_{fields['arch']}.deb")
    run("dpkg-deb", "--root-owner-group", "-Zgzip", "-z6", "--build", root, package)
    return package


def _build_rpm(root: Path, fields: dict[str, str]) -> Path:
    """Add RPM's own files to the tree at `root`, build the .rpm from it, and return its path."""
    _add_units(root / "usr/lib/systemd/system")
    _write(root / "usr/lib/systemd/system-preset" / units.PRESET.name, units.PRESET.read_bytes())
    _write(root / "usr/share/zsh/site-functions/_cni-order", manual.completion("zsh"))
    release.copy("LICENSE", root / "usr/share/licenses/cni-order")
    spec = root.with_name("cni-order.spec")
    _write(spec, _fill(spec.name, fields))
    folders = [f"--define={name} {root.parent}" for name in ("_topdir", "_tmppath", "_dbpath")]
    run("rpmbuild", "-bb", f"--target={fields['machine']}-linux", *folders, spec)
    return next(root.parent.glob("RPMS/*/*.rpm"))


if __name__ == "__main__":
    sys.exit(main())
