"""Whether the words around a team's setting leave it in force everywhere.

There is no end to the ways of saying "only here", so a short phrase beside a value stops the run unless it is known to
narrow nothing. There is no end to harmless headings either, so a heading stops the run only if it says that it narrows.
Any other unknown heading gets a warning, as does a whole sentence with no sign of a condition.
"""

import re

from seawall._check.reading.statements import Statement

ONE_NUMBER = (
    "one number holds for the whole repository, so describe an exception in a paragraph of its own, and mark its calls "
    "with `# seawall: ignore[rule] reason`"
)
_FEW_WORDS = 3
_CALLS = (
    r"((outbound|outgoing|external|remote|network|downstream|single) )*"
    r"(calls?|requests?|services?|clients?|dependenc(y|ies)|code)"
)
_CITATION = r"\b(p\d+|(adr|rfc)[ -]?\d+)\b"
_HARMLESS = re.compile(
    rf"\b(((for|on|in|across|(applies )?to) )?(all|any|every|each)( of)?( our)? {_CALLS}"
    r"|(per|each) (call|request|attempt|try|operation)|ever(ywhere)?|always|no (exceptions?|more)|none at all|at most"
    r"|(in )?total|(a )?hard (limit|cap|ceiling)|max(imum)?|(by )?default|yours|required|mandatory|must|enforced"
    r"|attempts?|tries|retries|times"
    r"|(with |use |using )?((exponential|full|capped|random|jittered) )*(back-?off|jitter)"
    r"|(honou?r|respect|obey|follow)\w* (the )?retry-after( header)?|see (the )?[\w#./:-]+|and|so|i\.e)(?!\w)"
)
_REASON = re.compile(r"\b(because|since|so that|to (keep|avoid|protect|prevent|stop|bound))\b((?!, (and )?\d).)*")
_CONDITION = re.compile(
    r"\b(only|except\w*|exclud\w+|exempt\w*|unless|but|if|when|while|until|during|provided|otherwise|apart from"
    r"|other than|(not|doesn't|don't) (apply|for|on|in)|(appl(y|ies)|limited|restricted) to|covers?)\b"
)
_KINDS_OF_WORK = (
    r"idempotent|gets?(?! (a|an|the|no)\b)|posts?|reads|writes|connect|batch\w*|jobs?|cron|nightly|reports?|exports?"
    r"|imports?|uploads?|downloads?|payments?|webhooks?|workers?|tasks?|scripts?|databases?|internal|staging|tests?"
)
_SET_ASIDE = r"examples?|bad|wrong|old|previous\w*|legacy|deprecated|propos\w+|draft|tbd|planned|future"
_PART = re.compile(
    rf"\b({_KINDS_OF_WORK}|{_SET_ASIDE}|safe|background|avoid)\b"
    r"|(^|\b(are|is|use[sd]?|holds?|limits|numbers|values|following) )(for|in|on) (?!(all|any|every|each)\b)"
)
"""Words that often name a part of the code, or a number that is not in force."""
_NARROWS = re.compile(rf"\b({_KINDS_OF_WORK}|{_SET_ASIDE}|only|except\w*|exclud\w+|exempt\w*|unless|overrides?)\b")
_TARGET = re.compile(r"(^for|\bfor the|\b(calls? to|(call|calling|against) the)) (?P<target>[\w-]+( [\w-]+)?)")
_NAMES_DOCUMENT = re.compile(r"\b(team|standards?|resilien(ce|cy)|reliability|guide(lines)?|handbook|conventions)\b")
_NAMES_SETTINGS = re.compile(r"\b(defaults|polic(y|ies)|rules|settings|limits|numbers|values|baseline)\b")
_NOT_IN_FORCE = re.compile(r"\b(examples?|bad|wrong|avoid|old|previous\w*|deprecated|propos\w+|planned|future)\b")
_GENERAL = re.compile(
    r"time-?outs?|deadlines?|retr(y|ies|ying|yable)|attempts?|tries|status(es)?|codes?|numbers?|limits?|defaults?"
    r"|settings?|values?|standards?|resilien(ce|cy)|reliability|polic(y|ies)|rules?|guidelines?|conventions?|budgets?"
    r"|requirements?|config(uration)?|parameters?|thresholds?|ceilings?|caps?|general|global(ly)?|summary|overview"
    r"|tl|dr|baseline|basics|principles|decisions?|back-?off|jitter|errors?|failures?|handling|strategy|behaviou?r|faults?"
    r"|calls?|calling|requests?|services?|clients?|dependenc(y|ies)|outbound|outgoing|external|remote|network|downstream"
    r"|max(imum)?|most|longest|hard|key|quick|reference|glance|current|required|allowed|agreed|mandatory|enforced"
    r"|team|house|company|engineering|repo(sitory)?|wide|seawall|checker|check|machine|readable|section|part"
    r"|all|any|every(where|thing|one)?|each|these|this|following|below|here|ours?|we|you|your|the|an?|and|of|for|in|on|to"
    r"|at|by|with(in)?|as|so|it|s|is|are|be|must|should|say|use|follows?|appl(y|ies)|holds?|set|keep|stay|what|how|when"
    r"|many|long|often|that|reads|out|short|never|not|do|don|t|non|classification"
    r"|logic|guidance|best|practices?|recommend(ed|ations?)|approach|expectations|constraints|targets|common|shared"
    r"|circuit|breakers?|breaking|bulkheads?|fallbacks?|idempotency|transient|fail(ed|ing)|tolerance|apis?|other|systems?"
    r"|will|which|shall"
)


class Unclear(Exception):
    """A line can be read in more than one way, or in none. The message says what to write."""


def unread_in(remark: str) -> list[str]:
    """The sentences after a value that set nothing. Raises `Unclear` for what may change the value's meaning."""
    unread = []
    for position, part in enumerate(re.split(r"[;()|]|\.(?: |$)|(?:^| )-+ |#", re.sub(_CITATION, "", remark))):
        if _CONDITION.search(_HARMLESS.sub("", part)):
            raise Unclear(f"it has a condition; {ONE_NUMBER}")
        rest = _HARMLESS.sub("", _REASON.sub("", re.sub(r"^ ?see ?$", "", part))).strip(" ,:!-")
        if re.search(r"\d", rest):
            raise Unclear(f"it has a second number; {ONE_NUMBER}")
        if rest and (position == 0 or len(rest.split()) <= _FEW_WORDS or _PART.search(rest)):
            raise Unclear(
                f"{part.strip(' ,')!r} is not understood. If it is a reason, begin it with `because`; {ONE_NUMBER}"
            )
        unread += [part.strip(" ,")] if rest else []
    return unread


def doubtful_among(statement: Statement, *, is_about_http: bool) -> list[str]:
    """The headings that may be narrower than the repository. Raises `Unclear` for one that says that it is."""
    doubtful = []
    for heading in statement.headings:
        unknown = _unknown_words(heading) - ({"http"} if is_about_http else set())
        is_refusal = re.match(r"(don't|do not|never) do\b|what not to do|don'ts?:?$|(\w+ to )?avoid:?$", heading)
        if not is_refusal and _is_about_all(heading, statement):
            is_marked = _PART.search(heading) or _CONDITION.search(heading)
            is_named = len(statement.headings) > 1 or (_NAMES_SETTINGS.search(heading) and not is_marked)
            is_plain = not unknown or _NAMES_DOCUMENT.search(heading) or (heading == statement.title and is_named)
            doubtful += [] if is_plain and not _NOT_IN_FORCE.search(heading) else [heading]
            continue
        if is_refusal or (unknown - {"http"} and (heading in statement.row or _narrows(heading))):
            raise Unclear(
                f"under {heading[:100]!r}, this seems to hold for a part of the code only. If it holds for all, "
                f"move it under a heading such as `Timeouts` or `Retry`; {ONE_NUMBER}"
            )
        doubtful += [heading] if unknown else []
    return doubtful


def _unknown_words(text: str) -> set[str]:
    return {word for word in re.findall(r"[^\W\d]+(?:-(?:out|off)s?)?", text) if not _GENERAL.fullmatch(word)}


def _narrows(heading: str) -> bool:
    """Whether it names a kind of work, makes an exception, or says whom its settings are for."""
    targets = (match["target"] for match in _TARGET.finditer(heading))
    return bool(_NARROWS.search(heading)) or any(_unknown_words(each) - {"http"} for each in targets)


def _is_about_all(heading: str, statement: Statement) -> bool:
    """A title is. So is `Acme defaults` over every setting, where a bare name such as `Ledger` may be one section."""
    if heading == statement.title:
        return True
    if heading not in statement.covering or _NOT_IN_FORCE.search(heading) or _CONDITION.search(heading):
        return False
    return bool(_NAMES_DOCUMENT.search(heading) or (_NAMES_SETTINGS.search(heading) and not _PART.search(heading)))
