"""Diagrams of a table, an agent and its runs, as DOT, Mermaid and pictures."""

from fsm_agent.drawing.architecture import architecture_diagram
from fsm_agent.drawing.diagram import Diagram
from fsm_agent.drawing.states import machine_diagram, run_diagram, traffic_diagram

__all__ = ["Diagram", "architecture_diagram", "machine_diagram", "run_diagram", "traffic_diagram"]
