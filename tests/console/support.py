import html
import re
from urllib.parse import urljoin


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links_of(response):
    return [html.unescape(href) for href in re.findall(r'(?:href|src)="([^"#]+)', response.text)]


def link(response, part):
    return next(href for href in links_of(response) if part in href)


def form(response, action):
    """The first form with that action: its URL, and its hidden fields."""
    found = re.search(rf'<form method="post" action="([^"]*{action})".*?</form>', response.text, re.DOTALL)
    fields = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', found[0])
    return urljoin(str(response.url), found[1]), {name: html.unescape(value) for name, value in fields}


def submit(client, response, action, headers=None, **fields):
    url, hidden = form(response, action)
    return client.post(url, data=hidden | fields, headers=headers)
