"""Writes docs/options.md, and the tables at the end of docs/migration.md. Run it after changing a flag."""

from pathlib import Path

from slimerl.compat.flags import TOPICS
from slimerl.config.model_args import MODEL_FLAGS
from slimerl.config.reference import flags_as_code, reference_page

DOCS = Path(__file__).resolve().parents[1] / "docs"
MARKER = "<!-- scripts/generate_docs.py writes everything below this line. -->"


def migration_page() -> str:
    prose = (DOCS / "migration.md").read_text().partition(MARKER)[0]
    lines = [prose + MARKER]
    for topic, rows in TOPICS.items():
        lines += ["", f"### {topic}", "", "| Flag | Here | Why, or what to use |", "|---|---|---|"]
        for names, rule in rows.items():
            verdict, reason = rule.describe()
            flags = "<br>".join(f"`--{name}`" for name in names.split())
            lines.append(f"| {flags} | {verdict} | {flags_as_code(reason)} |")
    lines += ["", "### Megatron: architecture", "", "| Flag | Checked against |", "|---|---|"]
    lines += [f"| `--{name}` | `{flag.source}` |" for name, flag in MODEL_FLAGS.items()]
    return "\n".join(lines) + "\n"


def pages() -> dict[Path, str]:
    return {DOCS / "options.md": reference_page(), DOCS / "migration.md": migration_page()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
