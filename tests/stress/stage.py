"""An appliance under mixed load, with a proxy and an agent, and the oracle's record of it all."""

import itertools
import random
import resource
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from string import ascii_lowercase

import httpx2
import psutil

from keyturn.client import operator, tokens, usage
from keyturn.client.keyfile import KeyFile
from keyturn.protocol.tokens import user_id
from tests.stress.exchanges import OK, Exchange, User, hang_up
from tests.stress.oracle import SECRET, Oracle, Spell, hit
from tests.support.appliance import answers, eventually, free_port
from tests.support.customers import ALWAYS, Customer

TENANTS = 4
PATIENCE_SECONDS = 300  # for a real engine's restart on a busy machine
RECENT_PROMPTS = 8  # among which a user chooses, so that some hit
SUSPENDED, REVOKED, WITHDRAWN = "tenant_suspended", "invalid_api_key", "key_not_released"
DOWN, NO_STATE = "engine_unavailable", "state_unavailable"


class Stage:
    """Each tenant has a user on the SDK's client and one behind the proxy. Four outcasts keep
    asking too: one suspended, one removed, one erased and one whose token is revoked."""

    def __init__(self, appliance, truth, monkeypatch):
        self.appliance, self.oracle = appliance, Oracle(truth)
        self.users, self.outcasts, self.recoveries = [], [], {}
        self._monkeypatch, self._served = monkeypatch, {}
        self._stopping, self._threads, self._loops = threading.Event(), ThreadPoolExecutor(64), []
        self.proxy_port = free_port()
        self._proxied = httpx2.Client(base_url=f"http://127.0.0.1:{self.proxy_port}")
        self._proxied.timeout = appliance.http.timeout = PATIENCE_SECONDS

    def start(self):
        self.tenants = [self.new_tenant() for _ in range(TENANTS)]
        self.start_proxy()
        for customer, proxied in itertools.product(self.tenants, (False, True)):
            self.users.append(self.new_user(customer, proxied))
        self._cast_out()
        names = {user.customer.name for user in self.users + self.outcasts[:2]}
        self.appliance.home.spawn(
            "tenant", "agent", *names, log=self.appliance.folder / "agent.log"
        )
        self.resume()
        return self

    def resume(self, wait=True):
        self._stopping.clear()
        for users, pause in ((self.users, 0.05), (self.outcasts, 0.5)):
            self._loops += [self._threads.submit(self._keep_asking, user, pause) for user in users]
        if wait:
            self.wait_for_service()

    def pause(self):
        self._stopping.set()
        while self._loops:
            self._loops.pop().result()

    def close(self):
        self._stopping.set()
        self.appliance.tenants.close()
        self.appliance.home.close()
        self._threads.shutdown()

    def start_proxy(self):
        place = "--url", self.appliance.url, "--policy", self.appliance.policy
        self.proxy = self.appliance.tenants.spawn(
            "proxy", *place, "--port", self.proxy_port, log=self.appliance.folder / "proxy.log"
        )
        eventually(lambda: answers(f"http://127.0.0.1:{self.proxy_port}"), PATIENCE_SECONDS)

    def new_tenant(self):
        return Customer(self.appliance, self._monkeypatch)

    def new_user(self, customer, proxied=False):
        client = self._proxied if proxied else self.appliance.http
        return User(customer, f"user-{random.randbytes(4).hex()}", client)

    def users_of(self, customer):
        return [user for user in self.users if user.customer is customer]

    def process(self, part):
        """`gateway` and `engine` each have a child that does the work: `worker` and `core`."""
        if parent := {"worker": "gateway", "core": "engine"}.get(part):
            return max(self.process(parent).children(), key=lambda child: child.memory_info().rss)
        others = {"proxy": self.proxy.pid, "supervisor": self.appliance.process.pid}
        return psutil.Process(others.get(part) or self.appliance.pids(part)[-1])

    def cap_memory(self, part, spare):
        process = self.process(part)
        process.rlimit(resource.RLIMIT_DATA, (process.memory_info().data + spare,) * 2)
        return process

    # The load

    def ask(self, user, prompt=None, length=8, midway=None, **manner):
        exchange = Exchange(user, prompt or text(random.random()), length, **manner).run(midway)
        self.oracle.exchanges.append(exchange)
        if exchange.outcome == OK:
            self._served[user] = exchange.began
        return exchange

    def _keep_asking(self, user, pause):
        dice = random.Random(user.name)
        for turn in itertools.count():
            number = turn // 4 - dice.randrange(RECENT_PROMPTS)
            prompt = dice.choice([text(number), f"{text((user.name, number))} {SECRET}{user.name}"])
            manner = {"chat": number % 2 == 0, "stream": dice.random() < 0.6}
            midway = hang_up if dice.random() < 0.1 else None
            exchange = self.ask(user, prompt, dice.choice([1, 4, 12, 48]), midway, **manner)
            if self._stopping.wait(pause if exchange.text else 0.5):
                return

    def wait_for_service(self, users=None):
        """Until each has the answer to a request that it sends from now on."""
        now, users = time.monotonic(), users or self.users

        def all_served():
            for loop in filter(Future.done, self._loops):
                loop.result()
            return all(self._served.get(user, 0) > now for user in users)

        eventually(all_served, PATIENCE_SECONDS)

    @contextmanager
    def fault(self, name, *outcomes, users=None, awaiting=None):
        """Requests may end with these outcomes, from now until service has returned by itself."""
        excuse = self.oracle.excuse(users or self.users + self.outcasts, *outcomes)
        yield
        over = time.monotonic()
        self.wait_for_service(awaiting or users)
        excuse.end()
        self.recoveries[name] = round(excuse.ended - over, 1)

    # Orders. Those that bar users return the ban, which the caller ends before it lifts it.

    def console(self):
        return operator.Console(self.appliance.url, self.appliance.policy)

    def ban(self, users):
        self.oracle.bans.append(ban := Spell(users))
        return ban

    def suspend(self, customer):
        with self.console() as console:
            console.suspend([customer.name])
        return self.ban(self.users_of(customer))

    def unsuspend(self, customer):
        with self.console() as console:
            console.resume([customer.name])

    def revoke(self, user):
        tokens.revoke_token(user.customer.tenant.store, user.token)
        user.customer.tenant.visit()
        return self.ban([user])

    def rotate(self, customer):
        self._wipe(customer, KeyFile.rotated)

    def erase(self, customer):
        self._wipe(customer, KeyFile.erased)
        return self.ban(self.users_of(customer))

    def _wipe(self, customer, change):
        self.oracle.wipes.append(wipe := Spell(self.users_of(customer)))
        customer.tenant.store.update(change)
        customer.tenant.release()
        wipe.end()

    def _cast_out(self):
        suspended, erased, removed = (self.new_tenant() for _ in range(3))
        self.outcasts = [self.new_user(c) for c in (suspended, erased, removed, self.tenants[0])]
        self.suspend(suspended), self.erase(erased), self.revoke(self.outcasts[-1])
        with self.console() as console:
            console.remove([removed.name])
        self.ban(self.outcasts)
        for user, code in zip(self.outcasts, (SUSPENDED, WITHDRAWN, REVOKED, REVOKED), strict=True):
            self.oracle.excuse([user], code)

    # The verdict

    def findings(self):
        self.pause()
        users = {each.user for each in self.oracle.exchanges}
        names = {user_id(u.customer.tenant.store.read().identity, u.name): u.name for u in users}
        rows = usage.of_everyone(self.appliance.url, self.appliance.policy, ALWAYS)
        found = self.oracle.findings({names.get(row["pseudonym"]): row for row in rows})
        logs = [log for log in self.appliance.folder.glob("*.log") if SECRET in log.read_text()]
        return found | ({"prompt in a log": logs} if logs else {})

    def assert_sound(self):
        found = {kind: (len(cases), cases[:3]) for kind, cases in self.findings().items()}
        outcomes = Counter(each.outcome for each in self.oracle.exchanges)
        hits = sum(bool(hit(each)) for each in self.oracle.exchanges)
        print(f"{outcomes.total()} requests, {hits} hits: {dict(outcomes)}")
        print(f"seconds until every user was served again: {self.recoveries}")
        assert not found, f"{found}\n{self.appliance.log[-4000:]}"


def text(seed):
    dice = random.Random(str(seed))
    return "".join(dice.choices(ascii_lowercase, k=dice.randrange(40, 200)))


@contextmanager
def staged(appliance, truth, monkeypatch):
    with closing(Stage(appliance.start(), truth, monkeypatch)) as stage:
        yield stage.start()
