//! The simulations of one replay. They all get each record, because a pipe can be read only once.

use std::sync::Arc;

use super::input::LogRecord;
use super::report::{Report, WakePolicyTrial};
use super::sessions::{InferredPass, SessionInference};
use super::simulation::Simulation;
use crate::config::{Config, WakeOn};
use crate::wake_pass::PassKind;

/// The values of `wake_on` that `--suggest` compares, with their names.
const TRIAL_POLICIES: [(WakeOn, &str); 2] =
    [(WakeOn::Request, "request"), (WakeOn::Browser, "browser")];
const NO_ESTIMATE_NOTE: &str = "there is no estimate for wake_on, because the log has no page \
    load (a page, and then an asset with the same user agent and that page as its referrer)";

/// The simulations, and the session inference that precedes them.
pub struct SimulationSet {
    /// `None` if no simulation needs wake passes.
    inference: Option<SessionInference>,
    simulations: Simulations,
}

struct Simulations {
    configured: Simulation,
    /// The same config with a pass for every request whose pass the log does not show. It replaces
    /// `configured` if the log has no page load, and is dropped at the first one.
    fallback: Option<Simulation>,
    trials: Vec<Trial>,
}

/// The config with one `wake_on` for all functions.
struct Trial {
    name: &'static str,
    /// `None` if that is the configured simulation.
    simulation: Option<Simulation>,
}

impl SimulationSet {
    /// If `suggest` is set, the report also has suggestions.
    pub fn new(config: &Arc<Config>, suggest: bool) -> Self {
        let requires_passes = !has_uniform_policy(config, WakeOn::Request);
        let mut trials = Vec::new();
        if suggest {
            trials.extend(TRIAL_POLICIES.map(|(wake_on, name)| Trial::new(config, wake_on, name)));
        }
        Self {
            inference: (requires_passes || suggest).then(|| SessionInference::new(config)),
            simulations: Simulations {
                configured: Simulation::new(config.clone(), suggest),
                fallback: requires_passes.then(|| Simulation::new(config.clone(), suggest)),
                trials,
            },
        }
    }

    /// Applies each record of `batch`. Records must be in time order.
    pub fn apply_records(&mut self, batch: Vec<LogRecord>) {
        let Some(inference) = &mut self.inference else {
            for record in &batch {
                self.simulations.configured.apply_record(record, InferredPass::default());
            }
            return;
        };
        for record in batch {
            inference
                .push_record(record, |record, pass| self.simulations.apply_record(record, pass));
        }
    }

    /// Completes the simulations, and builds the report.
    pub fn build_report(mut self) -> Report {
        if let Some(inference) = self.inference {
            inference.flush_records(|record, pass| self.simulations.apply_record(record, pass));
        }
        self.simulations.build_report()
    }
}

impl Simulations {
    fn apply_record(&mut self, record: &LogRecord, pass: InferredPass) {
        self.configured.apply_record(record, pass);
        if pass.is_page_load && self.configured.get_pass_selector().has_page_load() {
            self.fallback = None;
        }
        if let Some(fallback) = &mut self.fallback {
            let pass = InferredPass { kind: Some(PassKind::Click), is_page_load: false };
            fallback.apply_record(record, pass);
        }
        for simulation in self.trials.iter_mut().filter_map(|trial| trial.simulation.as_mut()) {
            simulation.apply_record(record, pass);
        }
    }

    fn build_report(self) -> Report {
        let lacks_page_loads = self.configured.get_pass_selector().lacks_page_loads();
        let mut report = match self.fallback {
            Some(fallback) if lacks_page_loads => {
                let mut report = fallback.finish();
                let effect = "lines that show no pass were replayed as under \"request\"";
                report.notes.insert(0, format!("{NO_ESTIMATE_NOTE}; {effect}"));
                report
            }
            _ => self.configured.finish(),
        };

        let mut wake_policies = Vec::new();
        for Trial { name, simulation } in self.trials {
            let Some(simulation) = simulation else {
                if !lacks_page_loads {
                    wake_policies.push(WakePolicyTrial::from_report(name, &report));
                }
                continue;
            };
            if simulation.get_pass_selector().lacks_page_loads() {
                if !lacks_page_loads {
                    report.notes.insert(0, NO_ESTIMATE_NOTE.into());
                }
                continue;
            }
            let trial_report = simulation.finish();
            wake_policies.push(WakePolicyTrial::from_report(name, &trial_report));
            // The trial's notes describe its estimate.
            if trial_report.is_estimate && !report.is_estimate {
                for note in trial_report.notes {
                    if !report.notes.contains(&note) {
                        report.notes.push(note);
                    }
                }
            }
        }
        if let Some(suggestion) = &mut report.suggestion {
            suggestion.wake_policies = wake_policies;
        }
        report
    }
}

impl Trial {
    fn new(config: &Config, wake_on: WakeOn, name: &'static str) -> Self {
        if has_uniform_policy(config, wake_on) {
            return Self { name, simulation: None };
        }
        let mut config = config.clone();
        for function in &mut config.functions {
            function.wake_on = wake_on;
        }
        Self { name, simulation: Some(Simulation::new(Arc::new(config), false)) }
    }
}

/// Whether every function of `config` that can sleep has `wake_on`.
fn has_uniform_policy(config: &Config, wake_on: WakeOn) -> bool {
    config.functions.iter().all(|function| !function.can_sleep() || function.wake_on == wake_on)
}
