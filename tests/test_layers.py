"""Each layer imports only from those above it."""

import re

from checking import ROOT

LAYERS = """errors limits threads ir formats arrays quant kernels ops profiles passes folding
extension codegen partition evaluate markup diagram options backends
model calling runtime api pickles interpreter media testing cli""".split()


def test_imports_follow_the_layers():
    for path in (package := ROOT / "tfl2jax").rglob("*.py"):
        own = path.relative_to(package).parts[0].removesuffix(".py")
        lines = re.findall(r"from tfl2jax(?:\.(\w+)| import (.*))", path.read_text())
        imported = {name for line in lines for name in re.findall(r"\w+", " ".join(line))}
        if not own.startswith("__"):
            assert not imported.intersection(LAYERS[LAYERS.index(own) + 1 :]), path
