"""Fills in the drills' HTML templates. Every value is escaped unless the template says otherwise."""

from seawall._util.extras import needs_extra

with needs_extra("service-drill"):
    import jinja2


def render(template: str, **values: object) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("seawall._drill", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(template).render(**values)
