"""The configs that ship with Rollyard."""

from pathlib import Path


def presets() -> dict[str, Path]:
    folder = Path(__file__).parent.parent / "presets"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def preset_description(path: Path) -> str:
    """A preset's first line is a comment that says what it is."""
    return path.read_text().partition("\n")[0].removeprefix("# ")
