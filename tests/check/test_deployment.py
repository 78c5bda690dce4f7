"""What proxies and start commands change about the code's findings."""

import pytest

APP = """
    import flask, requests, stamina
    app = flask.Flask(__name__)
    @stamina.retry(on=requests.Timeout){}
    def count():
        return requests.get("http://stock.shop.svc:8000/count", timeout=1)
    @app.get("/cart")
    def cart():
        return count()
"""
ISTIO = """
    kind: VirtualService
    spec:
      hosts: [HOST]
      http:
        - route: [{destination: {host: HOST.shop.svc.cluster.local}}]
          retries: {attempts: COUNT}
"""
ENVOY = """
    routes:
      - route:
          cluster: upstream_1
          retry_policy: {retry_on: 5xx, num_retries: COUNT}
    clusters:
      - name: upstream_1
        endpoint: {socket_address: {address: HOST}}
"""
GATEWAY = """
    kind: HTTPRoute
    spec:
      rules: [{backendRefs: [{name: HOST}], retry: {attempts: COUNT}}]
"""
NGINX = """
    upstream backend { server HOST:8000; }
    server {
        # proxy_next_upstream off;
        proxy_next_upstream CONDITIONS;
        location / { proxy_pass http://backend; }
    }
"""
PROXIES = {"istio.yaml": ISTIO, "envoy.yml": ENVOY, "route.yaml": GATEWAY, "nginx.conf": NGINX}


def proxy(name, host, retries=True):
    text = PROXIES[name].replace("HOST", host).replace("COUNT", "2" if retries else "0")
    return {f"deploy/{name}": text.replace("CONDITIONS", "error http_503" if retries else "off")}


@pytest.mark.parametrize("name", PROXIES)
@pytest.mark.parametrize("host", ["stock", "cart"], ids=["below the service", "above it"])
def test_a_proxy_that_retries_too(project, name, host):
    project.expect("nested-retry", {"cart/app.py": APP.format("  # defect"), **proxy(name, host)})
    project.expect("nested-retry", {"cart/app.py": APP.format(""), **proxy(name, host, retries=False)})


def test_a_proxy_for_what_may_be_another_service(project):
    others = {**proxy("istio.yaml", "search"), **proxy("envoy.yml", "mail")}
    project.expect("nested-retry", {"cart/app.py": APP.format("  # review"), **others})


def test_nginx_that_sends_a_post_again(project):
    text = NGINX.replace("CONDITIONS;", "timeout non_idempotent;  # defect").lstrip("\n").replace("\n", "\r\n")
    project.write({"app.py": "", "nginx.conf": b"\xef\xbb\xbf" + text.encode()})
    assert project.defects() == [("nginx.conf", 4)]


SERVICE = """
    import celery, flask, requests, subprocess
    app = flask.Flask(__name__)
    @app.get("/rates")
    def rates():
        subprocess.run(["convert"])  # defect
        return requests.get("https://rates.example/").json(){}
    @celery.shared_task
    def refresh():
        requests.get("https://rates.example/")  # defect
"""


@pytest.mark.parametrize(
    "files",
    [
        {"Procfile": "web: seawall run --timeout 10 -- gunicorn app:app"},
        {"Dockerfile": 'ENTRYPOINT ["seawall", "run", "--timeout", "10", "--"]\nCMD ["gunicorn", "app:app"]'},
        {"compose.yaml": "services:\n  web:\n    command:\n      - seawall\n      - run\n      - --timeout=10\n"},
        {"deploy/web.service": "[Service]\nExecStart=/srv/bin/seawall run \\\n  --timeout 10 -- gunicorn app:app"},
        {"bin/start.sh": 'exec python -m seawall run --timeout "$LIMIT" -- gunicorn app:app'},
        {"wsgi.py": "import seawall.auto\nseawall.auto.protect(timeout=10)"},
    ],
    ids=lambda files: next(iter(files)),
)
def test_seawall_run_limits_the_calls_of_a_request(project, files):
    project.expect("timeout", {"app.py": SERVICE.format(""), **files})


def test_a_worker_under_seawall_run_limits_the_calls_of_a_task(project):
    service = SERVICE.format("  # defect").rstrip().removesuffix("  # defect")
    project.expect("timeout", {"app.py": service, "Procfile": "worker: seawall run --timeout 9 -- celery worker"})


@pytest.mark.parametrize(
    "files",
    [
        {"Procfile": "# web: seawall run --timeout 10 -- gunicorn app:app"},
        {"Procfile": "web: seawall run --timeout 10 --observe-only -- gunicorn app:app"},
        {"other/Dockerfile": "CMD seawall run --timeout 10 -- python main.py", "other/main.py": ""},
    ],
    ids=["a comment", "observing", "another service"],
)
def test_a_command_that_protects_nothing_here(project, files):
    project.expect("timeout", {"app.py": SERVICE.format("  # defect"), **files})
