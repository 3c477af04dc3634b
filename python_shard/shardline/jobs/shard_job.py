"""The job of a shard: it sends heartbeats, loads its weights, and serves steps until it is killed."""

import threading
import time
from typing import NoReturn

from shardline.jobs.channel import Channel
from shardline.progress import PROGRESS
from shardline.proto import control_pb2 as control
from shardline.shard import start
from shardline.shard.service import ShardService


def serve(job: control.ShardJob, channel: Channel, inherited: int | None) -> NoReturn:
    threading.Thread(target=_beat, args=(channel, job.heartbeat_seconds), daemon=True).start()
    loaded = start.load(job, channel, inherited)
    service = ShardService(loaded.info, loaded.start_engine, loaded.checks, loaded.open_store)
    service.listen(job.socket_path)
    channel.send(control.Report(listening=True))
    service.run()


def _beat(channel: Channel, seconds: float) -> None:
    while True:
        heartbeat = control.Heartbeat(progress=PROGRESS.total, in_collective=PROGRESS.in_collective)
        channel.send(control.Report(heartbeat=heartbeat))
        time.sleep(seconds)
