"""Add the path file that makes `horovod` and `sparkdl` importable. The rest is in setup.cfg."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ALIASES = Path("hvrun", "aliases")


class BuildWithAliases(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel holds what lies in install_lib, and its code stays in the checkout.
            folder = Path(self.get_finalized_command("install").install_lib)
            aliases = ALIASES.resolve()
        else:
            folder, aliases = Path(self.build_lib), ALIASES
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "hvrun-aliases.pth").write_text(f"{aliases}\n")


setup(cmdclass={"build_py": BuildWithAliases})
