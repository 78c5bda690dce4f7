import asyncio
import concurrent.futures
import contextlib
import io
import threading

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import connection, connections, transaction
from django.http import Http404, HttpResponse, JsonResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, RequestFactory, TestCase
from django.test.client import BOUNDARY, encode_multipart
from django.utils.decorators import method_decorator
from django.views import View

import seawall.django
from seawall.django.idempotency import complete, idempotent, undo
from seawall.idempotency import KeyLost
from tests.django.shop.models import Order
from tests.django.site import inside, on_sqlite, second_database, serving


def user(request):
    return request.headers.get("Authorization")


def post(key="k-1", data=None, user="ada", path="/", **options):
    headers = {"Authorization": user, **({"Idempotency-Key": key} if key else {})}
    options = options or {"content_type": "application/json"}
    return Client(raise_request_exception=False).post(path, data or {}, headers=headers, **options)


def create(request):
    response = JsonResponse({"id": Order.objects.create().id}, status=201)
    response.set_cookie("session", "secret", httponly=True, samesite="Lax", max_age=60)
    return response


async def acreate(request):
    return JsonResponse({"id": (await Order.objects.acreate()).id}, status=201)


@pytest.mark.parametrize(("view", "atomic"), [(create, False), (create, True), (acreate, False), (acreate, True)])
def test_a_repeat_gets_the_first_response(database, view, atomic):
    with serving(idempotent(scope=user, atomic=atomic)(view)):
        first, again, strangers = post(), post(), post(user="bob")
        refused = [post(data={"other": 1}), post(key=None), post(user="")]
    assert (again.status_code, again.json(), again["Idempotent-Replayed"]) == (201, first.json(), "true")
    assert str(again.cookies) == str(first.cookies) and strangers.json() != first.json()
    assert [each.json()["reason"] for each in refused] == ["key_reused", "key_missing", "caller_unknown"]
    assert Order.objects.count() == 2


@on_sqlite
def test_a_repeat_of_a_running_request_gets_409(database, in_thread):
    running, go_on = threading.Event(), threading.Event()

    @idempotent(scope=user)
    def view(request):
        running.set()
        go_on.wait(30)
        return create(request)

    with serving(view):
        first = in_thread(post)
        assert running.wait(30) and post().status_code == 409
        go_on.set()
        assert first.result().status_code == 201


@pytest.mark.parametrize(("atomic", "status"), [(True, 201), (False, 500)])
@pytest.mark.parametrize("how", [lambda: 1 / 0, lambda: HttpResponse(status=500)], ids=["raise", "answer"])
def test_only_a_failure_that_was_rolled_back_may_run_again(database, atomic, status, how):
    failures = [how]

    @idempotent(scope=user, atomic=atomic)
    def view(request):
        response = create(request)
        return failures.pop()() if failures else response

    with serving(view):
        assert (post().status_code, post().status_code) == (500, status)
    assert Order.objects.count() == 1


def test_the_key_commits_with_the_writes(database):
    @idempotent(scope=user, atomic=True)
    def automatic(request):
        transaction.on_commit(lambda: 1 / 0)
        return create(request)

    @idempotent(scope=user)
    def by_hand(request):
        with transaction.atomic():
            complete({"id": Order.objects.create().id}, status=201)
        raise ZeroDivisionError

    for view in (automatic, by_hand):
        with serving(view):
            assert [post(view.__name__).status_code for _ in range(2)] == [500, 201]
    assert Order.objects.count() == 2


def test_an_undo_stops_a_call_that_comes_after_it(database):
    @idempotent(scope=user, atomic=True)
    def view(request):
        return JsonResponse({"undone": bool(undo(request.GET["of"]))}) if request.GET else create(request)

    with serving(view):
        assert post("u-1", path="/?of=late").json() == {"undone": False}
        assert (post("late").status_code, post("early").status_code) == (410, 201)
        assert post("u-2", path="/?of=early").json() == {"undone": True}


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_view_that_catches_the_loss_of_its_key_commits_nothing(database, is_nested):
    @idempotent(scope=user)
    def view(request):
        with connection.cursor() as cursor:
            cursor.execute("UPDATE seawall_idempotency_keys SET holder = 'another'")
        with transaction.atomic():
            Order.objects.create(note="charged")
            with contextlib.suppress(KeyLost), transaction.atomic() if is_nested else contextlib.nullcontext():
                complete({})
        return HttpResponse()

    with serving(view):
        assert (post().status_code, Order.objects.count()) == (409, 0)


@on_sqlite
def test_a_lost_key_spares_the_transaction_of_a_test_case(database):
    @idempotent(scope=user)
    def view(request):
        with connection.cursor() as cursor:
            cursor.execute("UPDATE seawall_idempotency_keys SET holder = 'another'")
        with transaction.atomic():
            Order.objects.create(note="charged")
            with contextlib.suppress(KeyLost), transaction.atomic():
                complete({})
        return HttpResponse()

    with inside(TestCase), serving(view):
        Order.objects.create(note="fixture")
        assert (post().status_code, Order.objects.get().note) == (409, "fixture")


def test_atomic_requests_still_rolls_back_and_a_404_is_replayed(database):
    connection.settings_dict["ATOMIC_REQUESTS"] = True

    @method_decorator(idempotent(scope=user), name="dispatch")
    class Missing(View):
        def post(self, request):
            create(request)
            raise Http404

    with serving(Missing.as_view()):
        first, again = post(), post()
    assert (first.status_code, again.status_code, again["Idempotent-Replayed"]) == (404, 404, "true")
    assert Order.objects.count() == 0


@on_sqlite
def test_many_views_share_a_few_threads(database):
    views, before = [idempotent(scope=user)(create) for _ in range(20)], set(threading.enumerate())
    for number, view in enumerate(views):
        with serving(view):
            assert post(f"k-{number}").status_code == 201
    assert len(set(threading.enumerate()) - before) < len(views)


@on_sqlite
def test_inside_a_transaction_it_refuses_to_run(database):
    request = RequestFactory().post("/", headers={"Authorization": "ada", "Idempotency-Key": "k"})
    with pytest.raises(ImproperlyConfigured, match="inside a transaction"):
        transaction.atomic(idempotent(scope=user)(create))(request)


@on_sqlite
def test_a_form_that_was_parsed_already_is_compared_by_its_fields_and_files(database):
    guarded = idempotent(scope=user)(lambda request: create(request) if request.FILES["scan"].read() else None)

    def upload(content):
        return post(data={"note": "a", "scan": SimpleUploadedFile("scan.txt", content)}, follow=False)

    with serving(lambda request: request.POST and guarded(request)):
        first, again, changed = upload(b"1"), upload(b"1"), upload(b"2")
    assert again.json() == first.json() and changed.status_code == 422
    assert again.cookies["session"].value == "secret"


@on_sqlite
@pytest.mark.parametrize("parsed_already", [False, True])
def test_a_form_that_broke_off_does_not_run_or_use_up_its_key(database, parsed_already):
    guarded = idempotent(scope=user)(lambda request: JsonResponse(request.POST))
    whole = encode_multipart(BOUNDARY, {"cents": "1990"})

    def send(arrived):
        return post(data={"cents": "1990"}, **{"wsgi.input": io.BytesIO(arrived)}).json()

    with serving(lambda request: [parsed_already and request.POST, guarded(request)][1]):
        assert send(whole[: whole.index(b"90")]).get("reason") == "request_incomplete"
        assert send(whole) == {"cents": "1990"}


@pytest.mark.parametrize("atomic", [False, True])
def test_a_stream_is_not_run_twice(database, atomic):
    view = idempotent(scope=user, atomic=atomic)(lambda request: StreamingHttpResponse(create(request)))
    with serving(view):
        assert post().status_code == 200 and post().json()["reason"] == "response_not_kept"
    assert Order.objects.count() == 1


def test_an_async_view_runs_on_when_its_client_leaves(database):
    running = asyncio.Event()

    @idempotent(scope=user)
    async def view(request):
        running.set()
        await asyncio.sleep(0.1)
        return await acreate(request)

    async def leave():
        headers = {"Authorization": "ada", "Idempotency-Key": "k-1"}
        task = asyncio.create_task(view(RequestFactory().post("/", {}, "application/json", headers=headers)))
        await running.wait()
        task.cancel()
        await asyncio.wait([task])

    async_to_sync(leave)()
    with serving(view):
        assert post().status_code == 201
    assert Order.objects.count() == 1


@on_sqlite
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize(("writes", "at_last"), [(True, 429), (False, 200)])
async def test_under_asgi_a_task_that_the_view_leaves_behind_holds_the_key(
    database, monkeypatch, is_async, writes, at_last
):
    monkeypatch.setattr("seawall.django.idempotency.STORE_WAIT", 0.05)
    go_on, tasks = asyncio.Event(), []

    async def charge():
        await go_on.wait()
        await seawall.Dependency("payments", timeout=60).acall(asyncio.sleep, 0, idempotent=not writes)

    async def view(request):
        tasks.append(asyncio.create_task(charge()))
        return HttpResponse(status=429 if len(tasks) == 1 else 200)

    async def status():
        headers = {"Authorization": "ada", "Idempotency-Key": "k-1"}
        return (await AsyncClient().post("/", {}, "application/json", headers=headers)).status_code

    with serving(idempotent(scope=user)(view if is_async else lambda request: async_to_sync(view)(request))):
        async with asyncio.timeout(60), ThreadSensitiveContext():
            assert [await status(), await status()] == [429, 409]
            go_on.set()
            while (last := await status()) == 409:
                await asyncio.sleep(0.01)
            await asyncio.gather(*tasks)
            await sync_to_async(connections.close_all)()
    assert last == at_last


@on_sqlite
@pytest.mark.parametrize("in_a_test_case", [False, True])
def test_under_wsgi_an_async_view_that_says_try_again_frees_its_key(database, monkeypatch, in_a_test_case):
    monkeypatch.setattr("seawall.django.idempotency.STORE_WAIT", 60)
    statuses = iter([429, 200])

    async def view(request):
        return HttpResponse(status=next(statuses))

    with serving(idempotent(scope=user)(view)), inside(TestCase) if in_a_test_case else contextlib.nullcontext():
        assert [post().status_code, post().status_code] == [429, 200]


def test_a_4xx_commits_with_its_writes_too_and_is_nothing_to_undo(database):
    @idempotent(scope=user, atomic=True)
    def view(request):
        if request.GET:
            return JsonResponse({"effect": undo("k-1").effect})
        Order.objects.create(note="declined")
        transaction.on_commit(lambda: 1 / 0)
        return HttpResponse(status=402)

    with serving(view):
        assert [post().status_code for _ in range(2)] == [500, 402]
        assert post("undo", path="/?undo").json() == {"effect": "none"}
    assert Order.objects.count() == 1


@on_sqlite
def test_an_atomic_view_may_complete_by_hand_or_roll_a_4xx_back(database):
    @idempotent(scope=user, atomic=True)
    def view(request):
        response = create(request)
        if request.GET:
            transaction.set_rollback(True)
            return HttpResponse(status=400)
        complete({})
        return response

    with serving(view):
        assert [post().status_code, post("other", path="/?bad").status_code] == [201, 400]
    assert Order.objects.count() == 1


@on_sqlite
def test_a_commit_that_fails_in_another_database_is_not_replayed_as_a_success(database, tmp_path):
    with second_database(tmp_path, ATOMIC_REQUESTS=True) as orders:
        second = transaction.get_connection("second")
        second.cursor().execute("CREATE TABLE line (id INTEGER REFERENCES shop_order DEFERRABLE INITIALLY DEFERRED)")

        @idempotent(scope=user)
        def view(request):
            second.cursor().execute("INSERT INTO line VALUES (%s)", [orders.create().id + 1])
            return HttpResponse(status=201)

        with serving(view):
            assert [post().status_code, post().status_code, orders.count()] == [500, 500, 0]


@on_sqlite
@pytest.mark.parametrize("atomic_requests", [True, False])
def test_on_sqlite_a_view_that_reads_and_then_writes_outlives_the_stores_writes(database, in_thread, atomic_requests):
    connection.settings_dict["ATOMIC_REQUESTS"] = atomic_requests
    others = []

    def write():
        with seawall.django.store.engine.begin() as tx:
            seawall.django.store.publish(tx, "meanwhile", 1)

    @idempotent(scope=user)
    def view(request):
        with transaction.atomic():
            Order.objects.count()
            others.append(in_thread(write))
            concurrent.futures.wait(others, 0.1)
            return create(request)

    with serving(view):
        assert post().status_code == 201
    others[0].result()


@on_sqlite
@pytest.mark.parametrize("parsed_already", [False, True])
def test_a_method_of_rest_framework_has_its_responses_and_errors_replayed(database, parsed_already):
    pytest.importorskip("rest_framework")
    from rest_framework import exceptions, response, views

    class Orders(views.APIView):
        def perform_authentication(self, request):
            return parsed_already and request.data

        @method_decorator(idempotent(scope=user, atomic=True))
        def post(self, request):
            order = Order.objects.create()
            if not request.data:
                raise exceptions.ValidationError({"sku": "is required"})
            return response.Response({"id": order.id}, status=201)

    with serving(Orders.as_view()):
        for key, data, status in [("good", {"sku": 7}, 201), ("bad", {}, 400)]:
            first, again = post(key, data), post(key, data)
            assert (first.status_code, again.status_code, again["Idempotent-Replayed"]) == (status, status, "true")
            assert first.json() == again.json()
        assert post("good", {"sku": 8}).status_code == 422
    assert Order.objects.count() == 1


@on_sqlite
@pytest.mark.parametrize(
    ("status", "writes", "runs"), [(500, None, 1), (403, None, 2), (403, "alone", 1), (429, "in a transaction", 1)]
)
def test_a_response_says_retry_after_only_if_a_repeat_will_run(database, status, writes, runs):
    seen = []

    @idempotent(scope=user)
    def view(request):
        with contextlib.nullcontext() if writes == "alone" else transaction.atomic():
            seen.append(Order.objects.create() if writes else Order.objects.count())
        return HttpResponse(status=status, headers={"Retry-After": "5"})

    with serving(view):
        assert [post().has_header("Retry-After") for _ in range(2)] == [runs == 2] * 2
    assert len(seen) == runs


@on_sqlite
def test_a_key_whose_process_died_does_not_run_again(database):
    with serving(idempotent(scope=user)(create)):
        post()
        with connection.cursor() as cursor:
            cursor.execute("SELECT headers FROM seawall_idempotency_keys")
            assert "secret" not in cursor.fetchone()[0]
            died = "state = 'running', effect = 'unknown', leased_until = 0, status = NULL, headers = NULL, body = NULL"
            cursor.execute(f"UPDATE seawall_idempotency_keys SET {died}")
        assert (post().json()["reason"], Order.objects.count()) == ("outcome_unknown", 1)
