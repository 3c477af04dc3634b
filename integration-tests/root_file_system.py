"""Carries a Dockerfile's steps out in fresh Debian root file systems, where there is no container engine.

It knows only the instructions that ours uses. Every mount is in a namespace that ends with its command.
"""

import json
import os
import re
import shlex
import shutil
import ssl
import subprocess
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

from outside_tools import succeed

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# A host behind a package mirror may trust a certificate that a fresh system does not.
HOST_CERTIFICATES = "/run/host-certificates"
TRUSTING = dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"], HOST_CERTIFICATES)


@dataclass
class Stage:
    root: Path
    variables: dict = field(default_factory=lambda: {"PATH": DEFAULT_PATH})
    workdir: str = "/"
    user: str = "0:0"
    entrypoint: tuple = ()
    volumes: tuple = ()

    def at(self, path):
        return self.root / str(Path(self.workdir, path)).lstrip("/")

    def prefix(self, mounts, variables, read_only):
        """Runs what follows it as process 1. `mounts` has a source and its options for each place."""
        root, lines = shlex.quote(str(self.root)), []
        for place, (source, options) in mounts.items():
            self.at(place).mkdir(parents=True, exist_ok=True) if Path(source).is_dir() else self.at(
                place
            ).touch()
            lines.append(shlex.join(["mount", "--bind", "-o", options, str(source), str(self.at(place))]))
        given = [f"{name}={value}" for name, value in (self.variables | variables).items()]
        inside = ["/usr/bin/env", "-i", f"--chdir={self.workdir}", *given]
        script = [
            f"mount --bind -o {'ro' if read_only else 'rw'} {root} {root}",
            f"mount -t proc proc {root}/proc",
            f"mount -t sysfs -o ro sysfs {root}/sys",
            *lines,
            f'exec chroot --userspec={self.user} --groups= {root} {shlex.join(inside)} "$@"',
        ]
        return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", " && ".join(script), "-"]

    def container(self, scratch, mounts):
        """As `docker run --read-only` gives it: each volume starts as a copy of what the image has there."""
        for place in self.volumes:
            succeed("cp", "--archive", "--no-target-directory", self.at(place), scratch / Path(place).name)
        volumes = {place: (scratch / Path(place).name, "rw") for place in self.volumes}
        return self.prefix(volumes | mounts, {"HOSTNAME": "3f1c9a"}, read_only=True)


def stages_of(dockerfile):
    """Each stage's base and instructions."""
    stages = {}
    for word, rest in re.findall(r"^([A-Z]+) (.*)", dockerfile.read_text().replace("\\\n", ""), re.MULTILINE):
        if word == "FROM":
            base, _, name = rest.split()
            stages[name] = (base, steps := [])
        else:
            steps.append((word, rest))
    return stages


def copy_context(source, target):
    """Our `.dockerignore` leaves everything out, names what comes in, and then leaves out some patterns."""
    everything, *rules = re.findall(r"^[^#\n].*", (source / ".dockerignore").read_text(), re.MULTILINE)
    assert everything == "*"
    target.mkdir()
    succeed(
        "cp", "--archive", "--parents", *(rule[1:] for rule in rules if rule[0] == "!"), target, cwd=source
    )
    for path in [path for rule in rules if rule[0] != "!" for path in target.glob(rule)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


class Builder:
    def __init__(self, dockerfile, context, folder, ready, caches):
        """`ready` has the stages that were built some other way; `caches`, each cache mount's folder."""
        self.stages, self.context, self.folder = stages_of(dockerfile), context, folder
        self.built, self.caches = dict(ready), caches

    def build(self, name):
        if name in self.built:
            return self.built[name]
        root = self.folder / name.replace(":", "-")
        if name in self.stages:
            base, steps = self.stages[name]
            stage = replace(parent := self.build(base), root=root)
            succeed("cp", "--archive", parent.root, root)
            for word, rest in steps:
                print(f"{name}: {word} {rest}")
                self._carry_out(stage, word, rest)
        else:
            succeed("debootstrap", "--variant=minbase", re.fullmatch(r"debian:(\w+)-slim", name)[1], root)
            stage = Stage(root)
        return self.built.setdefault(name, stage)

    def _carry_out(self, stage, word, rest):
        flags, rest = re.fullmatch(r"((?:--\S+\s+)*)(.*)", rest).groups()
        match word:
            case "RUN":
                mounts = {place: (self.caches[place], "rw") for place in re.findall(r"target=(\S+)", flags)}
                mounts[HOST_CERTIFICATES] = (ssl.get_default_verify_paths().cafile, "ro")
                prefix = stage.prefix(mounts, TRUSTING | {"HOME": "/root"}, read_only=False)
                subprocess.run([*prefix, "sh", "-c", rest], check=True, stdin=subprocess.DEVNULL)
            case "COPY":
                *sources, target = rest.split()
                other = flags and self.build(flags.strip().removeprefix("--from="))
                for source in (other.at(each) if other else self.context / each for each in sources):
                    # Links spare gigabytes, and no later step writes to these files.
                    how = ["--archive", "--link", "--remove-destination", *["-T"] * source.is_dir()]
                    succeed("cp", *how, source, stage.at(target))
            case "ENV":
                pairs = (pair.split("=", 1) for pair in shlex.split(rest))
                stage.variables = stage.variables | {
                    name: Template(value).substitute(stage.variables) for name, value in pairs
                }
            case "WORKDIR":
                stage.workdir = rest
                stage.at(".").mkdir(exist_ok=True)
            case "USER":
                stage.user = rest
            case "ENTRYPOINT":
                stage.entrypoint = json.loads(rest)
            case "VOLUME":
                stage.volumes = json.loads(rest)
            case _:
                assert word == "EXPOSE", f"`{word}` cannot be carried out"


def install_debootstrap():
    """Whether it is there now."""
    if not shutil.which("debootstrap") and shutil.which("apt-get") and os.geteuid() == 0:
        succeed("apt-get", "update", "--quiet")
        succeed("apt-get", "install", "--yes", "--no-install-recommends", "debootstrap")
    return os.geteuid() == 0 and shutil.which("debootstrap")
