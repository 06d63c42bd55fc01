//! The callback set by [`Builder::on_refusal`](crate::Builder::on_refusal).

use std::sync::Arc;

use super::Refusal;

type CallbackFn = dyn Fn(&Refusal) + Send + Sync;

/// An optional function that is called for each refusal. The default is unset.
#[derive(Clone, Default)]
pub(crate) struct RefusalCallback {
    function: Option<Arc<CallbackFn>>,
}

impl RefusalCallback {
    pub fn new(function: impl Fn(&Refusal) + Send + Sync + 'static) -> Self {
        Self { function: Some(Arc::new(function)) }
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.function.is_some()
    }

    /// Calls the function with `refusal`, if one is set.
    pub fn invoke(&self, refusal: &Refusal) {
        if let Some(function) = &self.function {
            function(refusal);
        }
    }
}

impl std::fmt::Debug for RefusalCallback {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("RefusalCallback").field("is_set", &self.is_set()).finish()
    }
}
