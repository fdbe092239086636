"""The composition root: builds the collector, receivers, admin server and background tasks."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec
from starlette.types import ASGIApp

from spanwarden.collector.delivery.workers import run_delivery
from spanwarden.collector.guard.routes import bind_routes
from spanwarden.collector.metrics.gauges import GaugeCollector
from spanwarden.collector.outage import start_heartbeat
from spanwarden.collector.receivers.auth import (
    AccessPolicy,
    build_access_policies,
    build_uvicorn_tls_options,
)
from spanwarden.collector.receivers.grpc import start_grpc_server
from spanwarden.collector.receivers.grpc_connections import run_eviction_loop
from spanwarden.collector.receivers.http import create_otlp_http_app
from spanwarden.collector.receivers.kafka.assignment import PartitionAssignment
from spanwarden.collector.receivers.limits import ServerLimits
from spanwarden.collector.receivers.listener import (
    SHUTDOWN_TIMEOUT_SECONDS,
    bind_listener,
    join_address,
    serve_app,
    split_address,
)
from spanwarden.collector.retention import RetentionTask
from spanwarden.collector.rule_reloader import RuleReloader
from spanwarden.collector.service import Collector, run_collector
from spanwarden.rules.loading.loader import compile_document
from spanwarden.settings import Settings
from spanwarden.storage.client import DaemonAddress, LocalConnection
from spanwarden.storage.data_directory import DAEMON_ADDRESS_FILENAME, write_atomically
from spanwarden.util.runtime import require_extra
from spanwarden.web.app import create_admin_app
from spanwarden.web.middleware import AuthMiddleware
from spanwarden.web.pages.context import OtlpUrls

log = logging.getLogger(__name__)


class Daemon(NamedTuple):
    collector: Collector
    grpc_address: str
    http_address: str
    admin_address: str
    stop_event: asyncio.Event
    """Set on SIGTERM and SIGINT."""


@asynccontextmanager
async def run_daemon(settings: Settings) -> AsyncIterator[Daemon]:
    """Run the daemon during the block. On exit, close the ports, then store the backlog."""
    assignment = PartitionAssignment(settings)
    rules = (
        assignment.load_rules(settings.rules) if settings.rules else compile_document({"rules": []})
    )
    if settings.kafka is not None:
        require_extra("confluent_kafka", "kafka")
    intake_access, api_access = build_access_policies(settings)
    intake_tls = build_uvicorn_tls_options(settings.tls, require_client_certificate=True)
    admin_tls = build_uvicorn_tls_options(settings.tls, require_client_certificate=False)
    os.umask(0o077)
    loop, stop_event = asyncio.get_running_loop(), asyncio.Event()
    loop.add_signal_handler(signal.SIGTERM, stop_event.set)
    loop.add_signal_handler(signal.SIGINT, stop_event.set)
    async with AsyncExitStack() as stack:
        collector = await stack.enter_async_context(run_collector(settings.data, settings))
        store, ingestion, metrics = collector.store, collector.ingestion, collector.metrics
        collector.activate_rules(rules)
        if settings.kafka is not None:
            await _start_kafka_receiver(stack, collector, settings, assignment)
        get_archived_position = None
        if settings.archive is not None:
            get_archived_position = await _start_archive_export(stack, collector, settings)
        reloader = None
        if settings.rules:
            reloader = RuleReloader(
                settings.rules,
                rules,
                assignment.load_rules,
                collector.activate_rules,
                metrics.rules_reload_successful,
            )
            loop.add_signal_handler(signal.SIGHUP, reloader.reload_requested.set)
        else:
            log.warning("no --rules: traces are stored but not checked; /rules suggests rules")
            metrics.rules_reload_successful.set(1)
            loop.add_signal_handler(signal.SIGHUP, lambda: None)

        # gRPC only logs the cause of a bind failure, so bind the address first to get the error.
        bind_listener(settings.grpc, "gRPC").close()
        http_listener = stack.enter_context(bind_listener(settings.http, "OTLP over HTTP"))
        admin_listener = stack.enter_context(bind_listener(settings.admin, "the admin port"))
        http_address, admin_address = _get_address(http_listener), _get_address(admin_listener)
        scheme = "https" if settings.tls else "http"
        external_url = (settings.external_url or f"{scheme}://{admin_address}").rstrip("/")
        gauges = GaugeCollector(store, ingestion.backlog, collector.pipeline, metrics, external_url)
        metrics.registry.register(gauges)
        await stack.enter_async_context(
            run_delivery(store, metrics.registry, settings, external_url)
        )

        # The receivers start before the admin port, so that readiness implies open OTLP ports.
        receiver_arguments = ingestion.accept_request, ingestion.record_rejection, intake_access
        await stack.enter_async_context(
            serve_app(
                create_otlp_http_app(
                    *receiver_arguments, json_handlers=bind_routes(collector.guard)
                ),
                http_listener,
                **intake_tls,
            )
        )
        grpc_host, grpc_port = split_address(settings.grpc)
        grpc_server, grpc_port = await start_grpc_server(
            join_address(grpc_host, grpc_port), *receiver_arguments, settings.tls
        )
        stack.push_async_callback(grpc_server.stop, SHUTDOWN_TIMEOUT_SECONDS)
        grpc_address = join_address(grpc_host, grpc_port)
        admin_app = create_admin_app(
            LocalConnection(store, collector),
            metrics,
            collector.pipeline,
            OtlpUrls(f"{scheme}://{http_address}", f"{scheme}://{grpc_address}"),
            settings.mapping,
        )
        authenticated_app = AuthMiddleware(admin_app, api_access, settings.external_url)
        await stack.enter_async_context(serve_app(authenticated_app, admin_listener, **admin_tls))
        await stack.enter_async_context(_serve_local_commands(admin_app, settings.data))

        retention = RetentionTask(
            store,
            collector.pipeline,
            ingestion,
            settings.retention,
            collector.get_lookback_seconds,
            get_archived_position,
            delete_guard_history=collector.guard.delete_expired_history,
        )
        background_tasks = [
            retention.run_retention_loop(metrics.retention_successful.set),
            collector.remasking.run_remasking_loop(),
            run_eviction_loop(grpc_port, ServerLimits()),
        ]
        if reloader:
            background_tasks.append(reloader.watch_files())
        background_tasks.append(collector.guard.run_maintenance_loop())
        if settings.judge.live is not None:
            from spanwarden.replay.judge.sampler import judge_live_traffic

            background_tasks.append(judge_live_traffic(store, settings))
        for coroutine in background_tasks:
            task = asyncio.create_task(coroutine)
            gauges.watch_task(task)
            stack.callback(task.cancel)
        stack.callback(start_heartbeat(settings.data, collector.clock).cancel)
        with collector.clock.running():
            yield Daemon(collector, grpc_address, http_address, admin_address, stop_event)


async def _start_kafka_receiver(
    stack: AsyncExitStack, collector: Collector, settings: Settings, assignment: PartitionAssignment
) -> None:
    """Consume the partitions of `assignment` until `stack` exits."""
    from spanwarden.collector.receivers.kafka.consumer import KafkaReceiver

    receiver = KafkaReceiver(
        collector.ingestion.accept_request,
        collector.ingestion.record_rejection,
        collector.clock,
        collector.metrics.registry,
        settings,
        assignment,
    )
    await stack.enter_async_context(receiver.run_in_background())


async def _start_archive_export(
    stack: AsyncExitStack, collector: Collector, settings: Settings
) -> Callable[[], int]:
    """Export to the archive until `stack` exits. Return a getter for the last archived position."""
    from spanwarden.archive.exporter_task import ArchiveExportTask

    export_task = ArchiveExportTask(
        collector.store, collector.metrics.registry, settings, collector.remasking.mask_copies
    )
    await stack.enter_async_context(export_task.run_in_background())
    return lambda: export_task.archived_position


@asynccontextmanager
async def _serve_local_commands(app: ASGIApp, data_directory: Path) -> AsyncIterator[None]:
    """Serve `app` on a loopback port, and write its URL and a random token to `data_directory`.

    A command that can read the directory then needs no settings, API token or TLS configuration.
    """
    address_file = data_directory / DAEMON_ADDRESS_FILENAME
    with bind_listener("127.0.0.1:0", "commands") as listener:
        address = DaemonAddress(f"http://{_get_address(listener)}", secrets.token_urlsafe())
        async with serve_app(AuthMiddleware(app, AccessPolicy(address.token)), listener):
            write_atomically(address_file, msgspec.json.encode(address))
            try:
                yield
            finally:
                address_file.unlink(missing_ok=True)


def _get_address(listener: socket.socket) -> str:
    return join_address(*listener.getsockname()[:2])
