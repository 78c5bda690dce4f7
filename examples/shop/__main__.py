"""`python -m examples.shop` starts the shop. Its subcommands shop in it, break it, mend it and audit it."""

import asyncio
import collections
import signal
import socket
import sqlite3
import subprocess
import sys
import time

import click

from examples.shop import audit, customers, faults, settings


@click.group(invoke_without_command=True)
@click.pass_context
def shop(context: click.Context) -> None:
    """Start the five services, and start again any that dies. $SHOP_DATA and $SHOP_PORT say where."""
    if context.invoked_subcommand:
        return
    for service in settings.SERVICES:
        try:
            socket.create_server(("127.0.0.1", settings.port(service))).close()
        except OSError as error:
            raise click.ClickException(f"{service} cannot have its port: {error}. Set SHOP_PORT to another") from error
    settings.DATA.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    running: dict[str, subprocess.Popen[bytes]] = {}
    try:
        while True:
            for service in settings.SERVICES:
                if service not in running or running[service].poll() is not None:
                    running[service] = _start(service)
            time.sleep(0.5)
    except KeyboardInterrupt:
        pass
    finally:
        for service, process in running.items():  # the checkout first, while the others can still answer it
            process.terminate()
            process.wait()
            (settings.DATA / f"{service}.pid").unlink(missing_ok=True)


def _start(service: str) -> subprocess.Popen[bytes]:
    uvicorn = [sys.executable, "-m", "uvicorn", f"examples.shop.{service}:app", "--log-level", "warning"]
    process = subprocess.Popen([*uvicorn, "--port", str(settings.port(service))])
    (settings.DATA / f"{service}.pid").write_text(str(process.pid))
    click.echo(f"{service} is starting on {settings.url(service)}")
    return process


@shop.command("break")
@click.argument("part", type=click.Choice(faults.PARTS))
@click.argument("fault", type=click.Choice(faults.FAULTS), default="fail")
def break_(part: str, fault: str) -> None:
    """Have a part answer 503 (fail), hang for 5 s, do either now and then (flaky), or answer 403 (deny)."""
    faults.switch(part, fault)


@shop.command()
@click.argument("part", type=click.Choice(faults.PARTS), required=False)
def mend(part: str | None) -> None:
    """Mend a part, or all."""
    for each in [part] if part else faults.PARTS:
        faults.switch(each, None)


@shop.command()
@click.argument("count", type=click.IntRange(min=1), default=20)
@click.option("--at-once", type=click.IntRange(1, 100), default=10, show_default=True)
def buy(count: int, at_once: int) -> None:
    """Place orders, and count the answers."""

    async def answers() -> collections.Counter[str]:
        return collections.Counter(
            [f"{r.status_code} {r.reason_phrase}" async for r in customers.place_orders(count, at_once)]
        )

    try:
        for answer, times in sorted(asyncio.run(answers()).items()):
            click.echo(f"{times:6,}  {answer}")
    except TimeoutError as error:
        raise click.ClickException(str(error)) from error


@shop.command("audit")
def audit_() -> None:
    """Check that each order is paid and reserved, or neither. The exit status is 1 if not."""
    try:
        found = audit.audit()
    except sqlite3.Error as error:
        raise click.ClickException(f"the books in {settings.DATA} cannot be read: {error}") from error
    click.echo(
        f"{found.orders} orders, {found.confirmed} confirmed, {found.refunded} refunded, {found.receipts} receipts"
    )
    click.echo("\n".join(found.problems) or "The books agree.")
    sys.exit(bool(found.problems))


if __name__ == "__main__":
    shop(prog_name="python -m examples.shop")
