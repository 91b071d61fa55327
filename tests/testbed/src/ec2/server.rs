//! Takes requests, records them and applies faults.

use std::time::Instant;

use bytes::Bytes;
use http::{Request, Response, StatusCode, header::AUTHORIZATION};

use super::{Action, ApiError, Call, Caller, Ec2, Params, World, api, fault::Effect, xml};
use crate::http::response;

type Work<T> = fn(&mut World, &Params) -> Result<T, ApiError>;

impl Ec2 {
    pub(super) async fn answer(self, request: Request<Bytes>) -> Response<String> {
        let form = request
            .uri()
            .query()
            .map_or(&request.body()[..], str::as_bytes);
        let params = Params::decode(form);
        let signature = request
            .headers()
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok());
        let result = match signature.and_then(Caller::from_authorization) {
            Some(caller) => self.call(caller, params).await,
            None => Err(ApiError::auth_failure()),
        };
        if let Some(verbatim) = result.as_ref().err().and_then(ApiError::as_verbatim) {
            return verbatim;
        }
        let (status, body) = match result {
            Ok(document) => (StatusCode::OK, document),
            Err(error) => (error.status, xml::error(&error)),
        };
        response(status, "text/xml;charset=UTF-8", body)
    }

    /// Makes an API call without HTTP, and returns the response document.
    pub async fn call(&self, caller: Caller, params: Params) -> Result<String, ApiError> {
        self.perform(caller, params, api::execute).await
    }

    /// For another cloud's front: a read that is recorded and struck by faults like any call, and
    /// gives all that the caller can see.
    pub(crate) async fn read(&self, caller: Caller, action: Action) -> Result<World, ApiError> {
        let see = |world: &mut World, _: &Params| Ok(world.clone());
        self.perform(caller, Params::new(action), see).await
    }

    async fn perform<T: Send + 'static>(
        &self,
        caller: Caller,
        params: Params,
        work: Work<T>,
    ) -> Result<T, ApiError> {
        // A task of its own, because hanging up does not take a request back.
        let task = tokio::spawn(self.clone().record(caller, params, work));
        task.await.expect("the simulator does not panic")
    }

    async fn record<T>(self, caller: Caller, params: Params, work: Work<T>) -> Result<T, ApiError> {
        let (index, effects) = {
            let mut state = self.lock();
            let throttled = (state.buckets.as_mut().zip(params.action()))
                .is_some_and(|(buckets, action)| !buckets.of(action).take(Instant::now()));
            let faults = state.faults.iter_mut();
            let effects = faults
                .filter_map(|fault| fault.strike(&caller, &params))
                .chain(throttled.then(|| Effect::Fail(ApiError::throttled())))
                .collect();
            state.calls.push(Call {
                at: Instant::now(),
                caller: caller.clone(),
                params: params.clone(),
                outcome: None,
            });
            (state.calls.len() - 1, effects)
        };
        let result = self.execute(&caller, &params, effects, work).await;
        self.lock().calls[index].outcome =
            Some(result.as_ref().map(drop).map_err(|error| error.code));
        result
    }

    async fn execute<T>(
        &self,
        caller: &Caller,
        params: &Params,
        effects: Vec<Effect>,
        work: Work<T>,
    ) -> Result<T, ApiError> {
        let mut substitute = (!caller.is_in_scope()).then(World::default);
        let mut late_error = None;
        for effect in effects {
            match effect {
                Effect::Fail(error) => return Err(error),
                Effect::FailAfterActing(error) => late_error = Some(error),
                Effect::Delay(latency) => tokio::time::sleep(latency).await,
                Effect::Hold(gate) => gate.cancelled().await,
                Effect::Stale(snapshot) => {
                    substitute.get_or_insert_with(|| World::clone(&snapshot));
                }
            }
        }
        let result = match &mut substitute {
            Some(world) => work(world, params),
            None => work(&mut self.lock().world, params),
        };
        late_error.map_or(result, Err)
    }
}
