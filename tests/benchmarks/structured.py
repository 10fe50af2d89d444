"""What a grammar costs and what speculation gains under one, on a running cpu server.

python tests/benchmarks/structured.py HOST:PORT
"""

import json
import sys
from typing import Literal

import jsonschema
from pydantic import BaseModel, ConfigDict

from specserve import Client, Reply
from specserve.bench.measure import measure
from specserve.bench.prompts import Prompt
from specserve.bench.report import PLAIN, SPECULATIVE, summarize


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid")  # as the openai package makes every schema


class Contact(Record):
    full_name: str
    job_title: str
    company: str
    email: str
    phone_number: str
    city: str


class Line(Record):
    description: str
    quantity: int
    unit_price: float


class Invoice(Record):
    invoice_number: str
    customer_name: str
    due_date: str
    currency: Literal["USD", "EUR", "GBP"]
    line_items: list[Line]


class Meeting(Record):
    title: str
    date: str
    start_time: str
    location: str
    attendees: list[str]
    is_recurring: bool


class Ticket(Record):
    product_name: str
    order_id: str
    problem_summary: str
    sentiment: Literal["positive", "neutral", "negative"]
    wants_refund: bool


class Employee(Record):
    full_name: str
    department: str
    job_title: str
    office_location: str


class Roster(Record):
    employees: list[Employee]


class ActionItem(Record):
    owner: str
    task: str
    deadline: str


class Minutes(Record):
    action_items: list[ActionItem]


# The people and firms here are made up.
TEXTS = {
    Contact: [
        "Best regards, Maria Okafor, Head of Procurement at Brightwater Logistics in Rotterdam. Write to "
        "m.okafor@example.com or ring +31 10 555 0142.",
        "Our new senior data engineer is Tomas Lindqvist. He joins Fernhill Analytics' Gothenburg office on Monday. "
        "His address is tomas.l@example.org, and his desk phone is 031-555-0178.",
        "For press questions, contact Priya Raman (communications director, Oakline Foods, Leeds) on 0113 496 0721 "
        "or at press@example.net.",
    ],
    Invoice: [
        "Invoice INV-20431 to Harbour View Dental, payable in US dollars by 14 March 2025: 3 office chairs at 189.50 "
        "each, and 2 standing desks at 420.00 each.",
        "Kestrel Garden Centre owes us for 40 bags of compost (6.25 euros a bag), 12 steel watering cans (14.90 "
        "each) and one delivery at 35.00. This is invoice 7782-B, due 2025-06-30.",
        "Bill no. A-1190. Customer: Northgate Primary School. 25 exercise books, GBP 1.20 apiece; 5 whiteboard "
        "marker sets, GBP 8.75 apiece. Please pay by 1 October 2025.",
    ],
    Meeting: [
        "The quarterly budget review is on 9 April 2025 at 14:30 in Conference Room B. Elena Petrova, Sam Whitfield "
        "and Yusuf Demir should come. It is a one-off.",
        "Reminder: our weekly design critique starts again on 2 September 2025, 10:00, in the third floor studio, "
        "with Hannah Cole, Diego Alvarez, Mei Tanaka and Rob Ellis.",
        "Can you book the Riverside Cafe for a farewell lunch on 18 July 2025 at 12:15? It will be just Nadia Haddad "
        "and Peter Brandt.",
    ],
    Ticket: [
        "I bought the AeroBrew 300 coffee maker (order 55-90218) last week, and it leaks water from the base every "
        "time I use it. This is really disappointing, and I want my money back.",
        "Order ZX-4471: the TrailLite hiking boots are very comfortable and I love them, but one lace was missing "
        "from the box. Could you just send a spare lace?",
        "Hello. The PixelView 27 monitor from order 882031 shows a thin green line down the left side of the screen. "
        "Please tell me how to arrange a repair.",
    ],
    Roster: [
        "Name | Department | Title | Office\nAmara Singh | Finance | Financial Controller | Dublin\nLeo Marchetti | "
        "Engineering | Site Reliability Engineer | Milan\nSofia Berg | Marketing | Content Strategist | Oslo",
        "Three people start this month. Daniel Reyes will be an account executive in Sales, based in Madrid. Grace "
        "Liu joins Legal in Singapore as a contracts counsel, and Omar Farouk joins Support in Cairo as a team lead.",
        "- Ines Duarte, Product Designer, Design (Lisbon)\n- Karl Weber, Payroll Specialist, Human Resources "
        "(Munich)\n- Joy Mensah, Security Analyst, Information Technology (Accra)",
    ],
    Minutes: [
        "Decisions: Laura will update the onboarding guide for new contractors by Friday. Ben is to renew the "
        "support contract with the hosting provider before the end of May. Chen will book the venue next week.",
        "We agreed that Marta migrates the billing database to the new cluster by 12 June, and that Idris writes "
        "the incident report for last week's outage by Wednesday.",
        "Action: Paul to send the revised floor plan to the landlord (Monday). Action: Anika to collect three quotes "
        "for the lift repair (end of the month). Action: Tom to order new access badges (tomorrow).",
    ],
}
SCHEMAS = {kind.__name__: kind.model_json_schema() for kind in TEXTS}
PROMPTS = [
    Prompt(
        [{"role": "user", "content": f"Extract {', '.join(kind.model_fields)} from this text, as JSON.\n\n{text}"}],
        kind.__name__,
    )
    for kind, texts in TEXTS.items()
    for text in texts
]


def contender(client, answers, constrained=True, **options):
    def answer(prompt):
        tokens = len(answers[prompt.text]) if prompt.text in answers else 200
        form = {"json_schema": SCHEMAS[prompt.category]} if constrained else {"end_id": -1}
        chunks = []
        for chunk in client.stream(prompt.messages, max_tokens=tokens, reuse_prefix=False, **form, **options):
            chunks.append(chunk)
            yield len(chunk.token_ids), chunk.round
        if constrained:
            reply = Reply.from_chunks(chunks)
            jsonschema.validate(json.loads(reply.text), SCHEMAS[prompt.category])
            assert answers.setdefault(prompt.text, reply.token_ids) == reply.token_ids

    return answer


def ratio(run):
    return "{:.3f}x ({:.3f} to {:.3f})".format(run["speedup"], *run["speedup_interval"])


with Client(sys.argv[1]) as client:
    answers = {}
    speculative, plain = contender(client, answers), contender(client, answers, draft_tokens=0)
    for prompt in PROMPTS:  # This compiles the schemas, and finds how long each answer is.
        list(speculative(prompt))
    waves = measure({SPECULATIVE: speculative, PLAIN: plain}, PROMPTS, 1)
    level = summarize(1, waves)
    rates = [level["runs"][name]["decode_tokens_per_second"] for name in (SPECULATIVE, PLAIN)]
    whole = [level["runs"][name]["total_tokens_per_second"] for name in (SPECULATIVE, PLAIN)]
    nodes = [node for wave in waves[SPECULATIVE] for each in wave.samples[0].rounds for node in each.nodes]
    forced = sum(node.accepted and node.source == "grammar" for node in nodes) / level["runs"][PLAIN]["tokens"]
    print(f"Speculation under a schema: {ratio(level['runs'][PLAIN])}, {rates[0]:.1f} against {rates[1]:.1f} tokens/s")
    print(f"  {level['tokens_per_round']:.1f} tokens a round, from {level['nodes_per_round']:.1f} drafted")
    print(f"  {forced:.0%} of the tokens were forced")
    print(f"  With the prefill: {whole[0] / whole[1]:.2f}x")
    print("  " + ", ".join(f"{name} {each['speedup']:.2f}x" for name, each in level["categories"].items()))
    if "--speculation-only" not in sys.argv:
        # The report's ratio is its first contender's rate over the other's, which here is the cost of the grammar.
        free = contender(client, answers, constrained=False, draft_tokens=0)
        level = summarize(1, measure({SPECULATIVE: free, PLAIN: plain}, PROMPTS * 2, 1))
        print(f"A plain step under a schema takes {ratio(level['runs'][PLAIN])} the time of one without")
