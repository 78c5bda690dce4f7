"""SDKs that the service does not configure: their own retries and sleeps end with the deadline."""

import smtplib
import socket

import botocore.config
import botocore.exceptions
import botocore.session
import openai
import pytest
import redis
import redis.asyncio
import requests
import sqlalchemy as sa
import stripe
import tenacity
import urllib3
from redis.backoff import ConstantBackoff
from redis.retry import Retry

import seawall
import seawall.sqlalchemy
from seawall.auto._calls import hosts
from tests.auto.support import LONG, SOON, serve, serve_async, stats_of, with_long_timeout
from tests.support.http_server import hang, reply
from tests.support.redis_server import redis_server

pytestmark = pytest.mark.usefixtures("protected")
COME_BACK_LATER = reply(503, b"{}", {"Retry-After": 20})
ENDLESS = sa.text("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n")


def with_boto(url):
    config = botocore.config.Config(retries={"total_max_attempts": 10}, s3={"addressing_style": "path"})
    session = botocore.session.Session()
    session.set_credentials("dummy", "dummy")
    client = session.create_client("s3", "us-east-1", endpoint_url=url, config=config)
    return lambda: client.head_bucket(Bucket="files"), botocore.exceptions.BotoCoreError


def with_openai(url):
    embeddings = openai.OpenAI(base_url=url, api_key="dummy", max_retries=10).embeddings
    return lambda: embeddings.create(model="m", input="text"), openai.APIConnectionError


def with_stripe(url):
    stripe.enable_telemetry = False
    customers = stripe.StripeClient("sk_dummy", base_addresses={"api": url}, max_network_retries=10).v1.customers
    return customers.create, stripe.APIConnectionError


def with_urllib3_retry(url):
    session = requests.Session()
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(10, backoff_factor=2)))
    return lambda: session.get(url), requests.RequestException


def with_tenacity(url):
    retry = tenacity.retry(wait=tenacity.wait_fixed(20), stop=tenacity.stop_after_attempt(5), reraise=True)
    return retry(lambda: requests.get(url).raise_for_status()), requests.RequestException


@pytest.mark.parametrize("sdk", [with_boto, with_openai, with_stripe, with_urllib3_retry])
def test_a_hung_host_costs_one_timeout_whatever_the_sdks_retries(sdk, server):
    server.script(hang)
    request, error_type = sdk(server.url)
    served = serve(request, "POST")
    assert (served.status, served.seconds < SOON, len(server.requests) <= 1) == (504, True, True)
    assert isinstance(served.error, error_type)


@pytest.mark.parametrize("sdk", [with_openai, with_stripe, with_urllib3_retry, with_tenacity])
def test_a_retry_whose_wait_does_not_fit_is_not_sent_early(sdk, server):
    server.script(COME_BACK_LATER)
    request, error_type = sdk(server.url)
    served = serve(request, "POST")
    assert (served.status in (503, 504), served.seconds < SOON, len(server.requests) <= 1) == (True, True, True)
    assert isinstance(served.error, error_type)


def test_a_retry_that_fits_is_made(server):
    server.script(reply(503, b"{}", {"Retry-After-Ms": 5}), reply(200, b'{"data": []}'))
    client = openai.OpenAI(base_url=server.url, api_key="dummy")
    with seawall.deadline(20):
        client.models.with_raw_response.list()
    assert (len(server.requests), stats_of(server).successes) == (2, 1)


async def test_async_openai_does_not_sleep_past_the_deadline(server):
    server.script(COME_BACK_LATER)
    async with openai.AsyncOpenAI(base_url=server.url, api_key="dummy") as client:
        embeddings = client.embeddings
        served = await serve_async(lambda: embeddings.create(model="m", input="text"), "POST")
    assert (served.status in (503, 504), served.seconds < SOON, len(server.requests) <= 1) == (True, True, True)


def test_a_loop_that_retries_for_ever_does_not_spin(server):
    server.script(COME_BACK_LATER)
    served = serve(tenacity.retry(wait=tenacity.wait_fixed(10))(lambda: requests.get(server.url).raise_for_status()))
    assert isinstance(served.error, seawall.DeadlineExceeded)


@pytest.fixture
def silent_port():
    """A port that takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_redis_retries_end_with_the_deadline(silent_port):
    client = redis.Redis("127.0.0.1", silent_port, socket_timeout=None, retry=Retry(ConstantBackoff(20), 10))
    for request in (lambda: client.get("key"), lambda: client.pipeline().get("key").execute()):
        served = serve(request)
        assert (served.status, served.seconds < SOON, isinstance(served.error, redis.RedisError)) == (504, True, True)


async def test_async_redis_is_bounded(silent_port):
    client = redis.asyncio.Redis(host="127.0.0.1", port=silent_port, socket_timeout=None)
    served = await serve_async(lambda: client.get("key"), "POST")
    assert (served.status, served.seconds < SOON, isinstance(served.error, redis.TimeoutError)) == (504, True, True)


@with_long_timeout
def test_redis_works_as_before_and_blocking_commands_are_left_alone(tmp_path, time_travel):
    with redis_server(tmp_path) as server, redis.Redis.from_url(server.url) as client:
        assert serve(lambda: time_travel.skip(LONG - 0.1) or client.blpop("jobs", 0.3)).status == 200
        with seawall.deadline(20):
            assert client.transaction(lambda pipe: (pipe.get("n"), pipe.multi(), pipe.incr("n")), "n") == [1]
        assert stats_of(server).successes == 3

        def take_a_job():
            client.blpop("jobs", 0.01)
            time_travel.skip(LONG)
            return client.get("n")

        # The job has left the queue, so the deadline must not stop the work on it.
        assert serve(take_a_job).result == b"1"


def test_a_refused_pipeline_is_emptied(silent_port):
    pipeline = redis.Redis("127.0.0.1", silent_port).pipeline().incr("n")
    with seawall.deadline(0), pytest.raises(redis.TimeoutError):
        pipeline.execute()
    assert len(pipeline) == 0


def test_a_silent_mail_server_is_bounded(silent_port):
    served = serve(lambda: smtplib.SMTP("127.0.0.1", silent_port, "localhost"))
    assert (served.status, served.seconds < SOON, isinstance(served.error, smtplib.SMTPException)) == (504, True, True)


@with_long_timeout
def test_an_engine_is_bounded_inside_requests(time_travel):
    engine = sa.create_engine("sqlite://")

    def query():
        with engine.connect() as connection:
            time_travel.skip(seawall.time_left() - 1.2)
            connection.execute(ENDLESS)

    served = serve(query)
    assert (served.status, served.seconds < SOON, isinstance(served.error, sa.exc.OperationalError)) == (
        504,
        True,
        True,
    )
    assert hosts._hosts["sqlite"].dependency.stats().timeouts == 1


@with_long_timeout
def test_a_migration_is_left_alone_on_an_engine_that_requests_use():
    engine = sa.create_engine("sqlite://")

    def migrate():
        with engine.begin() as connection:
            connection.connection.create_function("time_left", 0, seawall.time_left)
            return connection.scalar(sa.text("SELECT time_left()"))

    assert serve(migrate).result <= LONG
    forced = seawall.override("sqlite", "open", lasting=60, reason="test")
    try:
        assert migrate() is None
    finally:
        forced.lift()


@with_long_timeout
@pytest.mark.parametrize("commits_detached", [True, False])
def test_a_write_with_no_deadline_is_still_its_requests_effect(commits_detached):
    def handler():
        with sa.create_engine("sqlite://").connect() as connection:
            with seawall.detached():
                connection.execute(sa.text("CREATE TABLE orders (id)"))
                connection.execute(sa.text("INSERT INTO orders VALUES (1)"))
                if commits_detached:
                    connection.commit()
            connection.commit()
        return seawall.time_left()

    assert serve(handler).result == LONG


@with_long_timeout
def test_an_engine_that_only_a_migration_uses_is_untouched_and_the_service_may_protect_it():
    engine, own = sa.create_engine("sqlite://"), seawall.Dependency("db", timeout=5)
    engine.connect().close()
    seawall.sqlalchemy.protect(engine, own)
    assert serve(lambda: engine.connect().scalar(sa.text("SELECT 1"))).result == 1
    assert (own.stats().successes, hosts._hosts) == (1, {})


def test_redis_raises_its_own_error_when_it_has_too_many_retries_to_skip(tmp_path):
    # Each of its retries of a command has as many retries of connecting, as by default.
    retry = Retry(ConstantBackoff(1), 10)
    with redis_server(tmp_path) as server, redis.Redis("127.0.0.1", server.port, retry=retry) as client:
        client.client_pause(20_000, all=False)
        assert isinstance(serve(lambda: client.incr("n")).error, redis.TimeoutError)
