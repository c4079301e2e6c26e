"""The sentences that several checks share."""

from dataclasses import replace

from pystate.monitor._records.alert import Alert


def with_replay_command(saved: Alert) -> Alert:
    command = f"pystate replay {saved.path} --model package.module:factory"
    return replace(saved, message=f"{saved.message} To find the cause, run: {command}")


def describe_rate(first: float, now: float) -> str:
    course = f"has risen from {first:.3g} to" if now > 1.1 * first else "is"
    return f"The learning rate {course} {now:.3g}."
