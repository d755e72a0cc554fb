//! The workers' service.

use tideload_proto::dispatch_server::Dispatch;
use tideload_proto::{
    ClaimRequest, ClaimResponse, Input, RenewRequest, RenewResponse, ReportRequest, ReportResponse, RunId,
};
use tonic::{Request, Response, Status};

use super::{Api, Reply};

#[tonic::async_trait]
impl Dispatch for Api {
    async fn claim(&self, request: Request<ClaimRequest>) -> Reply<ClaimResponse> {
        Ok(Response::new(self.0.sequencer.call(request.into_inner()).await?.0))
    }

    async fn renew(&self, request: Request<RenewRequest>) -> Reply<RenewResponse> {
        Ok(Response::new(self.0.sequencer.call(request.into_inner()).await?.0))
    }

    async fn report(&self, request: Request<ReportRequest>) -> Reply<ReportResponse> {
        Ok(Response::new(self.0.sequencer.call(request.into_inner()).await?.0))
    }

    async fn get_input(&self, request: Request<RunId>) -> Reply<Input> {
        let (id, mut db) = (request.into_inner().id, self.0.store.connect().await?);
        let records = db.bodies("select body from inputs where run = $1", [id.into()]).await?.pop();
        Ok(Response::new(Input {
            records: records.ok_or_else(|| Status::not_found(format!("run {id} has no input")))?,
        }))
    }
}
