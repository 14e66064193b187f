"""`jaxref selftest`."""

import typer

from jaxref.cli import options
from jaxref.cli.output import print_json, print_table, progress, say_wrapped
from jaxref.cli.process import FAULT, computing


def command(as_json: options.JsonOption = False) -> None:
    """Check that this device computes in float64, on a small generated model of each kind of layer.

    The right answers come from the host's CPU, by the plain form of each formula. Nothing is downloaded.

    \b
    Example:
      jaxref selftest
    """
    with computing():
        from jaxref.kernels.residues import choice, probe
        from jaxref.running.provenance import device_name, versions
        from jaxref.selftest.comparing import TOLERANCE, largest_errors
        from jaxref.selftest.configs import CONFIGS

        errors, probed = {}, probe.errors()
        failed = probe.failures(probed)
        with progress("models", len(CONFIGS)) as advance:
            for name, config in () if failed else CONFIGS.items():  # a TPU would refuse them
                errors[name] = largest_errors(config)
                advance(1)
        failed += [name for name, own in errors.items() if not all(error <= TOLERANCE for error in own.values())]
        if as_json:
            result = {"passed": not failed, "failed": failed, "errors": errors, "tolerance": TOLERANCE}
            result |= {"probe": probed, "product": choice.taken("float64")}
            print_json(result | {"device": device_name(), "versions": versions()})
        else:
            rows = [(name, *(f"{error:.0e}" for error in own.values())) for name, own in errors.items()]
            print_table([("largest error in the logits", "prompt", "next token"), *rows])
            verdict = f"is off by more than {TOLERANCE if errors else probe.TOLERANCE:g} in: {', '.join(failed)}"
            say_wrapped(f"\n{device_name()} {verdict if failed else f'agrees with the host to {TOLERANCE:g}'}")
    if failed:
        raise typer.Exit(FAULT)
