"""A trainer and its Redis streams, with real actors in threads."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

from rollyard.envs.factory import Factory
from rollyard.envs.vec_env import open_vec_env
from rollyard.infra.redis.streams import RedisUnavailable, Streams
from rollyard.infra.stores import open_store
from rollyard.tasks.distributed.actors.actor import Actor
from rollyard.tasks.distributed.actors.experience import ActorExperience, PolicyVersions
from rollyard.tasks.jobs.context import StepContext
from rollyard.tasks.jobs.watchdog import Watchdog
from rollyard.tasks.records.actor_batch_counts import BatchCounts
from rollyard.tasks.runs.lease import new_id
from tests.support.pipelines import TOY, config_of
from tests.support.sites import ranks_of


def actors_of(pid):
    return ranks_of(pid, "rollyard.tasks.distributed.actors.local_actors")


class Rig(contextlib.ExitStack):
    def __init__(self, url, folder, *overrides):
        super().__init__()
        self.config = config = config_of(*TOY, "train.actors.count=2", *overrides)
        with open_vec_env(Factory.of(config.env), 1) as envs:
            self.spaces = envs.spaces
        self.url, self.folder, self.name = url, open_store(folder), f"rig:{new_id()}"
        self.inbox = f"rollyard:{{{self.name}}}:trainer"
        self.streams = self.enter_context(contextlib.closing(Streams(url, self.name)))
        self.streams.listen()
        self.callback(self.streams.clear)
        policies = PolicyVersions(self.folder, "trainer")
        self.experience = ActorExperience(
            config, self.spaces, self.streams, policies, 0, BatchCounts()
        )
        self.trainer = config.agent.trainer(self.spaces, self.experience, 0, config.steps)
        self.experience.weights = self.trainer.weights

    def start(self, index, kind=Streams):
        context = StepContext(self.config, self.spaces, Watchdog(600, "An actor"), self)
        actor, streams, over = Actor(context, self.folder, index), kind(self.url, self.name), []

        def serve():
            while not over:
                with contextlib.suppress(RedisUnavailable):
                    actor.serve(streams, lambda _: not over)
                time.sleep(0.02)

        ending = self.enter_context(ThreadPoolExecutor(1)).submit(serve)
        self.push(lambda *_: over.append(True))
        return ending

    def learn(self, updates):
        for _ in range(updates):
            self.trainer.advance(lambda: False)
        return self.trainer.digest
