"""The root cause, context and effect that the analysis gives each finding."""

SHOP = """
    import celery, django.db, requests, stamina, stripe

    http = requests.Session()

    def fetch(url, timeout=None):
        return requests.get(url, timeout=timeout)

    @celery.shared_task
    def reindex(key):
        http.get("https://index.example/")

    def view(request):
        fetch("https://a.example/")
        http.post("https://b.example/")
        request.user.save()
        reindex.delay(1)
        collect()

    def unused(row):
        fetch("https://c.example/")
        row.save()
        reindex.s(2).apply_async()

    @stamina.retry(on=stripe.APIConnectionError)
    def collect():
        stripe.Charge.create()
"""


def described(project):
    return [(each.line, each.cause.label, each.context, each.effect) for each in project.check().defects]


def test_sites_share_their_wrapper_client_or_task(project):
    client = "`http`, made by `requests.Session`"
    assert described(project.write({"shop.py": SHOP})) == [
        (10, client, "task", "none"),
        (13, "`fetch`", "request", "none"),
        (14, client, "request", "write"),
        (16, "the task `reindex`", "request", "write"),
        (20, "`fetch`", "unknown", "none"),
        (22, "the task `reindex`", "unknown", "write"),
        (24, "`collect`", "request", "payment"),
    ]


def test_a_key_outlives_moved_lines(project):
    before = [each.cause.key for each in project.write({"shop.py": SHOP}).check().defects]
    assert [each.cause.key for each in project.write({"shop.py": "\n    pass" + SHOP}).check().defects] == before
    assert len(set(before)) == 4


def test_a_script_is_told_from_a_service(project):
    project.write({"scripts/seed.py": "import requests\nrequests.get(url)"})
    assert described(project) == [(2, "seed.py", "script", "none")]
