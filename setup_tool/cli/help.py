"""The layout of `--help`: the commands first, and a long list of options in groups."""

import click

_GROUPS = {
    "Common options": ["--profile", "--venv", "--python", "--fallback", "--dry-run", "--require-gpu"],
    "What is installed": [
        "--placement",
        "--without",
        "--beside",
        "--replace",
        "--locks",
        "--no-autoload",
        "--autoload",
    ],
    "Testing and repair": ["--retry-gpu", "--repair", "--no-smoke", "--smoke-timeout"],
    "Downloads and folders": ["--index-url", "--wheelhouse", "--offline", "--cache-dir", "--data-dir"],
    "Output": ["--json", "--quiet", "--verbose", "--version", "--help"],
}
_OWN_OPTIONS = "Options"  # those in no group, which only one command has


class GroupedOptions(click.Command):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if isinstance(self, click.Group):
            self.format_commands(ctx, formatter)

        ungrouped = {}
        for parameter in self.get_params(ctx):
            record = parameter.get_help_record(ctx)
            if record and isinstance(parameter, click.Option):
                long_name = max(parameter.opts, key=len)
                ungrouped[long_name] = record

        sections: dict[str, list[tuple[str, str]]] = {_OWN_OPTIONS: []}
        for title, names in _GROUPS.items():
            sections[title] = [ungrouped.pop(name) for name in names if name in ungrouped]
        sections[_OWN_OPTIONS] += ungrouped.values()

        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=26)
