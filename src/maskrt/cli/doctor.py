import click

from maskrt.core.errors import MaskrtError


@click.command("doctor")
def doctor_command() -> None:
    """Show what is installed, what will run, and what to fix."""
    from maskrt.runtime.diagnosis import diagnose_installation

    problem_count = 0
    for finding in diagnose_installation():
        problem_count += finding.problem
        click.echo(f"{finding.topic:12} {'PROBLEM: ' * finding.problem}{finding.text}")
        if finding.fix:
            click.echo(f"{'':12} Fix: {finding.fix}")
    if problem_count:
        raise MaskrtError(f"problems found: {problem_count}")
